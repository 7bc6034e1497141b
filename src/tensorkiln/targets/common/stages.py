"""Decides, for any target, which stages to inline and which to compute inside another."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.ir.expr import Call, Load
from tensorkiln.ir.index import Index, Var
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import walk
from tensorkiln.ir.scalar_ops import SCALAR_OPS
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.access import contiguous_axis, innermost_axis
from tensorkiln.targets.common.extents import typical


def inline_all_but(s: Schedule, kept: Collection[str]) -> None:
    for nest in reversed(list(s.nests.values())):
        if (
            nest.name in s.nests
            and nest.name not in kept
            and not (nest.reducer or s.is_output(nest))
        ):
            step.inline(s, nest.name)


def memory_order(s: Schedule, nest: Nest) -> list[int]:
    """Lists the axes that have more than one element, outermost in memory first."""
    layout, shape = s.layout(nest.outputs[0]), nest.outputs[0].shape
    innermost = innermost_axis(layout, shape)
    outer = [axis for axis in layout.order if shape[axis] != 1 and axis != innermost]
    return outer if innermost is None else [*outer, innermost]


def lay_out_like_operands(s: Schedule, name: str) -> None:
    """Has an inner stage write along the axis that it reads along."""
    nest = s.nest(name)
    axis = contiguous_axis(s, nest)
    if axis in nest.axes and nest.axes.index(axis) != memory_order(s, nest)[-1]:
        last = nest.axes.index(axis)
        order = [other for other in range(len(nest.axes)) if other != last]
        step.transform_layout(s, name, str(Layout.permuted([*order, last])))


def arrange(s: Schedule, name: str, loops: Sequence[str]) -> None:
    """Makes these the innermost loops of a stage, in this order."""
    current = s.nest(name).loops
    wanted = (*(loop for loop in current if loop not in loops), *loops)
    if wanted != current:
        step.reorder(s, wanted)


def reduces_along_memory(s: Schedule, nest: Nest) -> bool:
    """Says whether a stage's vectors should run along a reduction axis, and not its result."""
    axis = contiguous_axis(s, nest)
    return axis is not None and axis in nest.reduce_axes and typical(axis.extent) >= 4


def inline_cheap_stages(s: Schedule) -> None:
    for nest in reversed(list(s.nests.values())):
        if nest.name in s.nests and _is_worth_inlining(s, s.nest(nest.name)):
            step.inline(s, nest.name)
    for nest in list(s.nests.values()):
        if not nest.routine and not s.is_output(nest):
            lay_out_like_operands(s, nest.name)


def _is_worth_inlining(s: Schedule, nest: Nest) -> bool:
    readers = s.readers(*nest.outputs)
    if nest.reducer or s.is_output(nest) or any(n.routine for n in (nest, *readers)):
        return False
    calls = [term for term in walk(nest.values) if isinstance(term, Call)]
    if not calls and len(nest.loads) < 2:
        return True
    reads = [(n, load) for n in readers for load in n.loads if load.tensor in nest.outputs]
    is_costly = any(call.op in SCALAR_OPS and SCALAR_OPS[call.op].costly for call in calls)
    if is_costly:
        return len(reads) == 1 and not is_repeated(*reads[0])
    return len(reads) <= (2 if _full_loads(nest) < 2 else 1)


def _full_loads(nest: Nest) -> int:
    return sum(not is_repeated(nest, load) for load in nest.loads)


def is_repeated(reader: Nest, load: Load) -> bool:
    """Says whether the reader comes back to the same element, as a broadcast does."""
    return any(a.high and a not in load.variables for a in reader.axes + reader.reduce_axes)


def work_stage(s: Schedule, name: str) -> str:
    work = step.cache_write(s, name)
    step.transform_layout(s, work, str(s.layout(s.nest(name).outputs[0])))
    return work


class Family(NamedTuple):
    """Holds the stages to compute inside another, which is their head."""

    members: dict[str, list[Index]]
    """Readers first, each with the extents of what one position on the shared axes needs."""
    shared: set[int]
    """Along these axes of the head every member is read only at the reader's own position, so
    none of its elements is computed twice."""


def family(
    s: Schedule,
    head: Nest,
    earlier: list[str],
    admits: Callable[[Nest, set[int]], bool],
    within: int | None = None,
) -> Family:
    """Finds the earlier stages to compute inside `head`.

    `admits` is asked about each stage, with the axes that would still be shared. The axis `within`
    is never one of them.
    """
    shared = {axis for axis in memory_order(s, head) if axis != within}
    follows: dict[str, dict[int, Var]] = {head.name: {a: head.axes[a] for a in shared}}
    for name in reversed(earlier):
        nest = s.nest(name)
        readers = s.readers(*nest.outputs)
        if s.is_output(nest) or any(reader.name not in follows for reader in readers):
            continue
        own = {}
        for axis in shared:
            positions = {
                _position_of(follows[reader.name][axis], load)
                for reader in readers
                for load in reader.loads
                if load.tensor in nest.outputs
            }
            if len(positions) == 1 and (position := positions.pop()) is not None:
                own[axis] = nest.axes[position]
        if admits(nest, set(own)):
            follows[name], shared = own, set(own)
    members = {}
    for name, own in list(follows.items())[1:]:
        fixed = {own[axis] for axis in shared}
        members[name] = [axis.extent for axis in s.nest(name).axes if axis not in fixed]
    return Family(members, shared)


def _position_of(axis: Index, load: Load) -> int | None:
    return load.operands.index(axis) if load.operands.count(axis) == 1 else None
