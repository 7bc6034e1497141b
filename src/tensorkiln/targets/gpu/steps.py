"""Builds, from the primitives, the steps that a GPU's schedules often take.

No step places a barrier: the back end puts one wherever threads exchange data.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.schedule.location_steps import compute_at, store_at
from tensorkiln.schedule.loop_steps import annotate, fuse, split
from tensorkiln.schedule.stage_steps import fuse_reduction, split_reduction
from tensorkiln.schedule.state import Nest, Schedule
from tensorkiln.targets.gpu.instructions import LANES
from tensorkiln.targets.gpu.vocabulary import BLOCK, SHARED, SHUFFLED, SPREAD, THREAD_X, THREAD_Y

_LAST_TERMS = 8
"""What the one thread that finishes a reduction adds up."""


def bind_blocks(s: Schedule, loops: Sequence[str]) -> None:
    for loop in loops:
        annotate(s, loop, BLOCK.name)


def cooperate(s: Schedule, loops: Sequence[str], threads_x: int, threads_y: int = 1) -> str:
    """Deals the iterations of adjacent loops out to a block's threads, neighbour to neighbour.

    Returns the loop over each thread's turns.
    """
    turns, x = split(s, fuse(s, loops), threads_x)
    annotate(s, x, THREAD_X.name)
    if threads_y > 1:
        turns, y = split(s, turns, threads_y)
        annotate(s, y, THREAD_Y.name)
    return turns


def reduce_across_threads(
    s: Schedule, stage: str, loop: str, threads_x: int, rows: tuple[int, int] | None = None
) -> None:
    """Computes a reduction at `loop` by a tree in shared memory, for any reducer.

    The threads along x share each element's terms. `rows` is an axis of the result, and how many
    threads along y share that.
    """
    terms, levels = fuse_reduction(s, stage), list[str]()
    for width in (threads_x, _LAST_TERMS) if threads_x > 2 * _LAST_TERMS else (threads_x,):
        levels.append(split_reduction(s, terms, width, "inner"))
    for name in (stage, *reversed(levels)):
        compute_at(s, name, loop)
        store_at(s, name, scope=SHARED.name)
        elements = s.nest(name).spatial_roots
        if name != stage:
            annotate(s, elements[-1], THREAD_X.name)
        if rows:
            annotate(s, split(s, elements[rows[0]], rows[1])[1], THREAD_Y.name)


def can_shuffle(nest: Nest) -> bool:
    """Says whether `reduce_by_shuffles` takes a reduction."""
    return bool(nest.reducer and nest.reducer.op) and not nest.outputs[0].dtype.is_narrow


def reduce_by_shuffles(s: Schedule, stage: str, loop: str, threads: int) -> None:
    """Computes a reduction to one element at `loop`, into a register of each of so many threads.

    They are whole warps along x. If there are several, only their totals meet in shared memory.
    """
    terms = fuse_reduction(s, stage)
    own = split_reduction(s, terms, threads, "inner")
    warps = split_reduction(s, terms, LANES, "outer") if threads > LANES else None
    for name in filter(None, (stage, warps, own)):
        compute_at(s, name, loop)
        store_at(s, name, scope=(SHARED if name == warps else SPREAD).name)
        if name != stage:
            annotate(s, s.nest(name).spatial_roots[-1], THREAD_X.name)
    annotate(s, s.nest(warps or stage).reduce_roots[0], SHUFFLED.name)
