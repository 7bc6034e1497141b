"""Defines primitives that add and remove stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.expr import Expr, Load
from tensorkiln.ir.index import ceil_div, low, minimum, product, unravel, variable
from tensorkiln.ir.node import Rewriter, Substitution, substitute, variables_of
from tensorkiln.ir.tensor import SUM_OF_BLOCKS, Stage, Tensor, compute
from tensorkiln.schedule.location_steps import parse_layout
from tensorkiln.schedule.long_sums import is_plain_sum
from tensorkiln.schedule.loop_steps import check_positive, check_unclaimed
from tensorkiln.schedule.state import PART_AXIS, Nest, Schedule
from tensorkiln.schedule.stored_forms import part_layout, stored_form
from tensorkiln.schedule.trace import Primitive


def _check_untouched(s: Schedule, nest: Nest) -> None:
    if nest.routine:
        raise ScheduleError(f"{nest.name} is written as loops, and cannot be rewritten")
    if nest.relations or nest.computed_at or nest.stored_at:
        raise ScheduleError(f"{nest.name} is already scheduled: do this first")
    for loop in nest.loops:
        check_unclaimed(s, nest, loop)


def _redirect(
    s: Schedule, readers: Sequence[Nest], tensors: Sequence[Tensor], read: Callable[[Load], Expr]
) -> None:
    def rule(term: Any) -> Any:
        return read(term) if isinstance(term, Load) and term.tensor in tensors else term

    rewriter = Rewriter(rule)
    for reader in readers:
        if reader.routine:
            raise ScheduleError(f"{reader.name} is written as loops, and needs its whole operand")
        s.update(reader, values=tuple(map(rewriter, reader.values)))


def _drop_unread(s: Schedule) -> None:
    for nest in reversed(list(s.nests.values())):
        if not s.is_output(nest) and not s.readers(*nest.outputs):
            for loop in nest.loops:
                check_unclaimed(s, nest, loop)
            del s.nests[nest.name]


@Primitive
def inline(s: Schedule, stage: str) -> None:
    """Replaces each read of a stage with its expression."""
    nest = s.nest(stage)
    _check_untouched(s, nest)
    if nest.reducer or s.is_output(nest):
        raise ScheduleError(f"{stage} is a {'reduction' if nest.reducer else 'result'}")

    def expression(load: Load) -> Expr:
        value = nest.values[nest.outputs.index(load.tensor)]
        return substitute(value, dict(zip(nest.axes, load.operands, strict=True)))

    _redirect(s, s.readers(*nest.outputs), nest.outputs, expression)
    _drop_unread(s)


@Primitive
def cache_read(s: Schedule, tensor: str, readers: Sequence[str]) -> str:
    """Adds a stage that copies a tensor, and has `readers` read the copy. Returns its name."""
    source, nests = s.tensor(tensor), [s.nest(name) for name in readers]
    if not nests or any(source not in nest.inputs for nest in nests):
        raise ScheduleError(f"each reader must read {tensor}")
    copy = compute(s.unused_name(f"{tensor}_copy"), source.shape, lambda i: source[i])
    assert copy.stage
    _redirect(s, nests, [source], lambda load: copy[load.operands])
    s.insert(Nest.of(copy.stage), next(n for n in s.nests.values() if n.name in readers))
    return copy.name


@Primitive
def cache_write(s: Schedule, stage: str) -> str:
    """Moves a stage's work to a new stage, which it then only copies. Returns the new name."""
    nest = s.nest(stage)
    _check_untouched(s, nest if nest.follows else replace(nest, computed_at=None, stored_at=None))
    work = Stage(
        s.unused_name(f"{stage}_work"), nest.axes, nest.values, nest.reduce_axes, nest.reducer
    )
    s.insert(replace(Nest.of(work), limits=nest.limits, computed_at=nest.computed_at), nest)
    here = [axis.value for axis in nest.axes]
    copied = tuple(tensor[here] for tensor in work.outputs)
    copier = replace(nest, values=copied, reduce_axes=(), reducer=None, limits=())
    s.nests[stage] = copier.with_root_loops()
    return work.name


@Primitive
def fuse_reduction(s: Schedule, stage: str) -> str:
    """Merges a stage's reduction axes into one, for `split_reduction`. Returns its loop."""
    nest = s.nest(stage)
    _check_untouched(s, nest)
    if not nest.reducer or nest.limits:
        raise ScheduleError(f"{stage} is not a reduction, or is part of a split one")
    extents = [axis.extent for axis in nest.reduce_axes]
    whole = variable(nest.reduce_axes[0].name, product(extents))
    place = Substitution(dict(zip(nest.reduce_axes, unravel(whole.value, extents), strict=True)))
    values = tuple(map(place, nest.values))
    s.nests[stage] = replace(nest, values=values, reduce_axes=(whole,)).with_root_loops()
    return s.nest(stage).reduce_roots[0]


@Primitive
def split_reduction(s: Schedule, loop: str, factor: int, keep: str) -> str:
    """Cuts a reduction axis into `k * factor + j`, and reduces in two stages.

    The new stage, whose name is returned, has one more axis, `part`, and the old stage reduces
    over only that. With `keep="inner"` it is `j`: independent lanes. With `keep="outer"` it is
    `k`: blocks, for threads or for the cache. A block can be split again, into lanes.
    """
    nest = s.owner(loop)
    _check_untouched(s, nest)
    check_positive("factor", factor)
    if loop not in nest.reduce_roots or keep not in ("inner", "outer"):
        raise ScheduleError("it takes a reduction loop, and keeps its `inner` or `outer` half")
    axis = nest.reduce_axes[nest.reduce_roots.index(loop)]
    blocks = ceil_div(axis.extent, factor)
    # A limit must keep a reduction loop in it, or it would also cut the initialisation short.
    is_limited = any(axis in variables_of(limit) for limit in nest.limits)
    if is_limited and (keep == "outer" or low(blocks) < 2):
        raise ScheduleError(
            f"{loop} has a limit, and can only be split into several steps of lanes"
        )
    name = f"{PART_AXIS}{len(nest.part_axes) or ''}"
    part = variable(name, minimum(factor, axis.extent) if keep == "inner" else blocks)
    rest = variable(axis.name, blocks if keep == "inner" else factor)
    outer, inner = (rest, part) if keep == "inner" else (part, rest)
    position = outer.value * factor + inner.value
    place = Substitution({axis: position})
    partial = Stage(
        s.unused_name(f"{nest.name}_partial"),
        (*nest.axes, part),
        tuple(map(place, nest.values)),
        tuple(rest if other is axis else other for other in nest.reduce_axes),
        nest.reducer,
    )
    margin = axis.extent - 1 - position
    limits = (*map(place, nest.limits), *([] if is_nonnegative(margin) else [margin]))
    s.insert(replace(Nest.of(partial), limits=limits), nest)
    total = variable(axis.name, part.extent)
    here = [other.value for other in (*nest.axes, total)]
    values = tuple(tensor[here] for tensor in partial.outputs)
    reducer = SUM_OF_BLOCKS if keep == "outer" and is_plain_sum(nest) else nest.reducer
    merging = replace(nest, values=values, reduce_axes=(total,), reducer=reducer, limits=())
    s.nests[nest.name] = merging.with_root_loops()
    return partial.name


@Primitive
def precompute(s: Schedule, tensor: str, layout: str) -> None:
    """Computes a tensor that depends only on constants at compile time, packed as `layout`."""
    known = s.tensor(tensor)
    if not s.is_constant(known) or known in s.outputs:
        raise ScheduleError(f"{tensor} is a result, or depends on something that is not constant")
    if known not in s.defined:
        raise ScheduleError(f"{tensor} is already packed, in the layout of what it is a part of")
    if known.stage and len(known.stage.outputs) > 1:
        raise ScheduleError(f"{tensor} is one of several results of its stage")
    s.layouts[known] = parse_layout(layout, known)
    if known not in s.inputs:
        _check_untouched(s, s.nests.pop(tensor))
        s.inputs.append(known)
        s.constants.add(known)
        _drop_unread(s)


@Primitive
def precompute_stored(s: Schedule, stage: str, layout: str) -> list[str]:
    """Packs the codes and scales that a constant stage decodes as `layout`, at compile time.

    The stage stays, and decodes what was packed. Returns the names of those buffers.
    """
    nest = s.nest(stage)
    _check_untouched(s, nest)
    constant, *others = nest.outputs
    if others or not s.is_constant(constant):
        raise ScheduleError(f"{stage} has several results, or reads what is not constant")
    wanted = parse_layout(layout, constant)
    if not (form := stored_form(constant, wanted.order)):
        raise ScheduleError(f"packing what {stage} decodes would make it larger")
    if {x.name for x in form.parts} & {x.name for x in s.inputs}:
        raise ScheduleError(f"what {stage} decodes is already packed")
    s.layouts |= {part: part_layout(part, constant, wanted) for part in form.parts}
    s.inputs += form.parts
    s.constants.update(form.parts)
    s.update(nest, values=(form.value,))
    _drop_unread(s)
    return [part.name for part in form.parts]
