"""Defines primitives that say where a stage is computed, and where and how its result is kept."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule.loop_steps import check_positive
from tensorkiln.schedule.state import Nest, Schedule
from tensorkiln.schedule.trace import Primitive


def _attach(s: Schedule, stage: str, loop: str, follows: bool) -> None:
    nest, host = s.nest(stage), s.owner(loop)
    if nest.routine:
        raise ScheduleError(f"{stage} is written as loops, and only runs whole")
    if host is nest or not set(nest.loops).isdisjoint(s.enclosing(host)):
        raise ScheduleError(f"{loop} is inside {stage} itself")
    s.update(nest, computed_at=loop, follows=follows)


def _internal(s: Schedule, stage: str) -> Nest:
    nest = s.nest(stage)
    if s.is_output(nest):
        raise ScheduleError(f"{stage} is a result of the kernel: apply this to its cache_write")
    return nest


@Primitive
def compute_at(s: Schedule, stage: str, loop: str) -> None:
    """Computes, at the start of each iteration of `loop`, just the box that the iteration reads.

    The stage's own loops then run over that box. Every reader must already be inside `loop`.
    """
    _internal(s, stage)
    _attach(s, stage, loop, follows=False)


@Primitive
def widen(s: Schedule, stage: str, extents: Sequence[int]) -> None:
    """Has a stage compute a box of at least these extents, as far as its tensor reaches.

    Where the tensor is padded to whole tiles, the stage then has no tails though its reader has.
    """
    nest = s.nest(stage)
    if not nest.computed_at or nest.follows:
        raise ScheduleError(f"{stage} is not computed at a loop of its readers")
    if len(extents) != len(nest.axes):
        raise ScheduleError(f"{stage} has {len(nest.axes)} axes")
    for extent in extents:
        check_positive("extent", extent)
    s.update(nest, least_extents=tuple(extents))


@Primitive
def consume_at(s: Schedule, stage: str, loop: str) -> None:
    """Computes `stage` at the end of each iteration of its producer's `loop`, on the new box."""
    _attach(s, stage, loop, follows=True)


@Primitive
def store_at(
    s: Schedule,
    stage: str,
    loop: str | None = None,
    scope: str = "scratch",
    padding: Sequence[Sequence[int]] = (),
) -> None:
    """Keeps a stage's buffer in `scope`, and for an iteration of `loop` if that is given.

    Otherwise a buffer lives where its stage is computed. Each pair in `padding` adds elements to
    the stride of a dimension in memory, to keep rows off the same cache sets.
    """
    nest = _internal(s, stage)
    if loop:
        s.owner(loop)
    if scope not in s.vocabulary.scopes:
        raise ScheduleError(f"the scope must be one of {', '.join(s.vocabulary.scopes)}")
    dimensions = len(s.layout(nest.outputs[0]).parts)
    if any(len(p) != 2 or not 0 <= p[0] < dimensions or p[1] < 0 for p in padding):
        raise ScheduleError(f"padding takes a dimension below {dimensions} and a count of elements")
    s.update(
        nest, stored_at=loop, scope=s.vocabulary.scopes[scope], padding=tuple(map(tuple, padding))
    )


def parse_layout(text: str, tensor: Tensor) -> Layout:
    try:
        layout = Layout.parse(text)
    except ValueError as error:
        raise ScheduleError(str(error)) from None
    if layout.rank != tensor.rank:
        raise ScheduleError(f"{tensor.name} has {tensor.rank} axes, and not {layout.rank}")
    return layout


@Primitive
def transform_layout(s: Schedule, stage: str, layout: str) -> None:
    """Lays out a stage's buffer as `layout`. No index changes: only addresses do."""
    nest = _internal(s, stage)
    if nest.padding:
        raise ScheduleError(f"{stage} already has padded strides: choose its layout before that")
    for tensor in nest.outputs:
        s.layouts[tensor] = parse_layout(layout, tensor)
