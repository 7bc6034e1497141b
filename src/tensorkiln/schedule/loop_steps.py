"""Defines primitives that reshape the loops of one stage."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.expr import Guard
from tensorkiln.ir.loops import PARALLEL, UNROLLED, VECTORISED
from tensorkiln.schedule.state import Fuse, Lookahead, Nest, Schedule, Split
from tensorkiln.schedule.trace import Primitive

TAILS = ("guard", "peel", "pad")
_MOST_LINES = 16


def check_positive(what: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ScheduleError(f"the {what} must be a positive integer")


def check_unclaimed(s: Schedule, nest: Nest, loop: str) -> None:
    """Raises `ScheduleError` if anything names a loop that is about to be replaced."""
    named = loop in nest.kinds or loop in nest.partitioned
    named = named or loop in (nest.init_loop, nest.unswitched)
    for other in s.nests.values():
        named = named or loop in (other.computed_at, other.stored_at)
        named = named or any(loop in (ahead.over, ahead.at) for ahead in other.lookaheads)
    if named:
        raise ScheduleError(f"{loop} is annotated or holds a stage: reshape loops before that")


def _replace_loops(
    s: Schedule, nest: Nest, old: Sequence[str], new: Sequence[str], relation: Split | Fuse
) -> None:
    for loop in old:
        check_unclaimed(s, nest, loop)
    start = nest.loops.index(old[0])
    s.update(
        nest,
        loops=(*nest.loops[:start], *new, *nest.loops[start + len(old) :]),
        relations=(*nest.relations, relation),
        reduce_loops=nest.reduce_loops.union(new if old[0] in nest.reduce_loops else ()),
    )


@Primitive
def split(s: Schedule, loop: str, factor: int, tail: str = "guard") -> tuple[str, str]:
    """Turns `for i in n` into `for i.o in ceil(n / factor): for i.i in factor`.

    No iteration past `n` ever runs. Where `factor` may not divide `n`, `tail` says how:

    - `guard` gives `i.i` an extent that is computed at run time, or a mask if it is vectorised.
    - `peel` makes a copy of the body of `i.o` for each size that the last tile can have, so that
      every tile has constant extents, and a narrower tile stays in registers too.
    - `pad` is `guard`, but later steps see `factor` iterations even if `n` is less. Threads then
      share the tile out as they would a whole one.
    """
    nest = s.owner(loop)
    check_positive("factor", factor)
    if tail not in TAILS:
        raise ScheduleError(f"the tail policy must be one of {', '.join(TAILS)}")
    halves = f"{loop}.o", f"{loop}.i"
    _replace_loops(s, nest, [loop], halves, Split(loop, *halves, factor, tail))
    return halves


@Primitive
def fuse(s: Schedule, loops: Sequence[str]) -> str:
    """Turns `for i in m: for j in n` into `for i+j in m * n`."""
    if not loops:
        raise ScheduleError("there are no loops to fuse")
    nest = s.owner(loops[0])
    start = nest.loops.index(loops[0])
    if nest.loops[start : start + len(loops)] != tuple(loops):
        raise ScheduleError(f"they must be adjacent and in order among {', '.join(nest.loops)}")
    if len({loop in nest.reduce_loops for loop in loops}) > 1:
        raise ScheduleError("a reduction loop cannot be fused with a spatial one")
    if len(loops) == 1:
        return loops[0]
    fused = f"{nest.name}/({'+'.join(loop.partition('/')[2] for loop in loops)})"
    _replace_loops(s, nest, loops, [fused], Fuse(tuple(loops), fused))
    return fused


@Primitive
def reorder(s: Schedule, loops: Sequence[str]) -> None:
    """Puts these loops of one stage in this order, in the positions that they hold together."""
    if len({s.owner(loop).name for loop in loops}) != 1 or len(set(loops)) != len(loops):
        raise ScheduleError("they must be distinct loops of one stage")
    nest, wanted = s.owner(loops[0]), iter(loops)
    s.update(nest, loops=tuple(next(wanted) if loop in loops else loop for loop in nest.loops))


@Primitive
def annotate(s: Schedule, loop: str, kind: str) -> None:
    """Gives a loop a kind from the vocabulary. The back end acts on it when it emits code."""
    nest = s.owner(loop)
    if kind not in s.vocabulary.loop_kinds:
        raise ScheduleError(f"the kind must be one of {', '.join(s.vocabulary.loop_kinds)}")
    if loop in nest.kinds:
        raise ScheduleError(f"{loop} is already {nest.kinds[loop].name}")
    chosen = s.vocabulary.loop_kinds[kind]
    if loop in nest.reduce_loops and chosen.concurrent:
        raise ScheduleError(f"the iterations of {loop} update the same element: split_reduction")
    if (
        loop in nest.reduce_loops
        and chosen is VECTORISED
        and not (nest.reducer and nest.reducer.op)
    ):
        raise ScheduleError("lanes can only be combined by a single operation: split_reduction")
    s.update(nest, kinds={**nest.kinds, loop: chosen})


def vectorise(s: Schedule, loop: str) -> None:
    annotate(s, loop, VECTORISED.name)


def unroll(s: Schedule, loop: str) -> None:
    annotate(s, loop, UNROLLED.name)


def parallel(s: Schedule, loop: str) -> None:
    annotate(s, loop, PARALLEL.name)


@Primitive
def tensorise(s: Schedule, loop: str, instruction: str) -> None:
    """Makes a loop, with all inside it, an instruction from the vocabulary.

    The stage must compute what the instruction does. That its operands lie as the instruction
    reads them, and that the target has it, is checked when code is emitted.
    """
    nest, offered = s.owner(loop), s.vocabulary.instructions
    inside = nest.loops[nest.loops.index(loop) :]
    if not nest.kinds.keys().isdisjoint(inside):
        raise ScheduleError(f"{loop} or a loop inside it already has a kind")
    if instruction not in offered:
        raise ScheduleError(f"the instruction must be one of: {', '.join(offered)}")
    if len(nest.values) != 1:
        raise ScheduleError(f"{nest.name} has several results, and an instruction has one")
    chosen = offered[instruction]
    if refusal := chosen.refusal(nest.values[0], nest.reducer):
        raise ScheduleError(f"{instruction} {refusal}")
    if chosen.within_lanes and [each in nest.reduce_loops for each in inside] != [False, True]:
        raise ScheduleError(f"{instruction} takes a spatial loop around a sum's innermost loop")
    kinds = [VECTORISED, chosen] if chosen.within_lanes else [chosen]
    s.update(nest, kinds={**nest.kinds, **dict(zip(inside, kinds, strict=False))})


@Primitive
def partition(s: Schedule, loop: str) -> None:
    """Cuts a loop into up to three, so that the middle one has no border tests and no tails."""
    nest = s.owner(loop)
    s.update(nest, partitioned=nest.partitioned | {loop})


@Primitive
def unswitch(s: Schedule, loop: str) -> None:
    """Tests the guard that a stage's value is once for each iteration of `loop`.

    Each side gets its own copy of the body, so what only one side reads, and is computed in there,
    is skipped on the other. The inner loops must have no say in the condition.
    """
    nest = s.owner(loop)
    if len(nest.values) != 1 or not isinstance(nest.values[0], Guard) or nest.reducer:
        raise ScheduleError(f"{nest.name} is not a choice between two values")
    if nest.unswitched:
        raise ScheduleError(f"{nest.name} is already unswitched at {nest.unswitched}")
    s.update(nest, unswitched=loop)


@Primitive
def separate_init(s: Schedule, loop: str) -> None:
    """Initialises a reduction in front of `loop`, and not in front of its first reduction loop."""
    nest = s.owner(loop)
    if not nest.reducer:
        raise ScheduleError(f"{nest.name} is not a reduction")
    s.update(nest, init_loop=loop)


@Primitive
def prefetch(
    s: Schedule,
    tensor: str,
    over: str,
    at: str,
    distance: int = 1,
    lines: int = _MOST_LINES,
    length: int | None = None,
) -> None:
    """Fetches the memory that lies `distance` stretches past the stretch being read.

    A stretch is what one iteration of `over` reads of an input. The requests are spread evenly
    over the iterations of `at`, which is `over` or a loop inside it. Each asks for at most so many
    cache `lines`, since more would only stall it.

    `length` states the elements of a whole stretch, for where the last is cut short. The requests
    are then spread over the most iterations that there can be, and `distance` may be 0, for a loop
    that runs before the stretch is read.
    """
    source, nest = s.tensor(tensor), s.owner(at)
    s.owner(over)
    if length is not None:
        check_positive("length", length)
    if length is None or distance != 0:
        check_positive("distance", distance)
    check_positive("count of lines", lines)
    if source not in s.inputs:
        raise ScheduleError(f"{tensor} is computed by this kernel, so it is already in a cache")
    ahead = Lookahead(source, over, at, distance, lines, length)
    s.update(nest, lookaheads=(*nest.lookaheads, ahead))


@Primitive
def prefetch_lines(s: Schedule, tensor: str, over: str, at: str, distance: int = 1) -> None:
    """Fetches the cache lines that `over` will touch so many iterations from now.

    They may lie apart, as the rows of a tile do, and be those of an input or of a result. The
    requests are spread over the iterations of `at`. An access that is not evenly strided gets none.
    """
    source, nest = s.tensor(tensor), s.owner(at)
    s.owner(over)
    if distance != 0:
        check_positive("distance", distance)
    if source not in (*s.inputs, *s.outputs):
        raise ScheduleError(f"{tensor} is kept inside this kernel, so it is already in a cache")
    ahead = Lookahead(source, over, at, distance, _MOST_LINES, None, "lines")
    s.update(nest, lookaheads=(*nest.lookaheads, ahead))


@Primitive
def prefetch_beyond(s: Schedule, tensor: str, over: str, at: str, length: int) -> None:
    """Fetches the `length` bytes that follow a constant, which are the next kernels' constants.

    Each iteration of `at` asks for one line. The count goes on through the iterations of `over` and
    wraps around, so a thread with enough of them fetches every line, wherever it starts.
    """
    source, nest = s.tensor(tensor), s.owner(at)
    s.owner(over)
    check_positive("length", length)
    if source not in s.constants:
        raise ScheduleError(f"{tensor} is not one of the kernel's constants")
    ahead = Lookahead(source, over, at, 0, 1, length, "beyond")
    s.update(nest, lookaheads=(*nest.lookaheads, ahead))
