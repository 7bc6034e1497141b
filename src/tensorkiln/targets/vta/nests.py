"""Reads a tensorised loop nest as strides over the entries of buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.expr import TRUE, Call, Expr, NonNegative
from tensorkiln.ir.index import Index, Var, stride_of
from tensorkiln.ir.instructions import Strides, strides_of
from tensorkiln.ir.loops import For, Statement, Store
from tensorkiln.ir.node import Substitution, variables_of


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """In entries, for each operand."""
    before: int = 0
    after: int = 0
    """How many of its first and last steps are padding."""


UNIT = Axis(1, (0, 0, 0))


class StridedAccess(NamedTuple):
    offset: Index
    """In elements."""
    lanes: int
    """The elements of an entry."""


@dataclass(frozen=True)
class Sweep:
    """Holds the part of a nest that does not change with the loops around it."""

    steps: tuple[tuple[For, tuple[int, ...]], ...]
    starts: tuple[StridedAccess, ...]
    borders: tuple[tuple[Var | None, int, Index], ...]
    """An element is padding where `sign * var + rest` is negative."""

    def at(self, bind: Substitution) -> tuple[list[Axis], list[int], bool]:
        """Returns its axes, each operand's first entry, and whether it is more than padding."""
        extents = {loop.var: number(bind(loop.extent)) for loop, _ in self.steps}
        first, end, has_data = dict.fromkeys(extents, 0), dict(extents), True
        for var, sign, rest in self.borders:
            margin = number(bind(rest))
            if var is None:
                has_data &= margin >= 0
            elif sign > 0:
                first[var] = max(first[var], -margin)
            else:
                end[var] = min(end[var], margin + 1)
        starts = [divmod(number(bind(offset)), lanes) for offset, lanes in self.starts]
        if any(rest for _, rest in starts):
            raise ScheduleError("an instruction would start in the middle of an entry")
        axes = [
            Axis(extents[x.var], strides, first[x.var], extents[x.var] - end[x.var])
            for x, strides in self.steps
        ]
        has_data &= all(first[var] < end[var] for var in extents)
        return axes, [entry for entry, _ in starts], has_data


def number(index: Index) -> int:
    if not isinstance(index, int):
        raise ScheduleError(f"{index} is not known when the instructions are made")
    return index


class StridedNest:
    def __init__(self, outermost: For) -> None:
        self.loops: list[For] = []
        self.condition: Expr = TRUE
        body: Statement = outermost
        while not isinstance(body, Store):
            if isinstance(body, For):
                self.loops += [body] * bool(body.var.high)
                if not body.var.high and body.extent != 1:
                    self.condition &= NonNegative.intern((body.extent - 1,))
            elif isinstance(body, loops.If) and body.otherwise == loops.Block(()):
                self.condition &= body.condition
            else:
                raise ScheduleError(f"{outermost.var} is {outermost.kind.name}, and holds a stage")
            body = body.body
        self.store = body
        self.at_start = Substitution({loop.var: 0 for loop in self.loops})

    def sweep(
        self, accesses: Sequence[StridedAccess], lanes: Mapping[Strides, int], inside: Expr = TRUE
    ) -> Sweep:
        """Returns the nest's sweep over the entries that these accesses touch.

        `lanes` has the strides and extent of each loop that lies within one entry. The hardware
        runs those whole. Past a tensor's end they meet only its layout's padding.
        """
        steps = []
        for loop in self.loops:
            found = strides_of(loop.var, [access.offset for access in accesses])
            strides = tuple(x for x in found if isinstance(x, int) and x >= 0)
            if loop.var.high < lanes.get(strides, 0):
                continue
            parts = [divmod(x, access.lanes) for x, access in zip(strides, accesses, strict=False)]
            if len(parts) < len(found) or any(rest for _, rest in parts):
                raise ScheduleError(f"{loop.var} neither steps over entries nor lies within one")
            steps.append((loop, tuple(stride for stride, _ in parts)))
        starts = (StridedAccess(self.at_start(offset), lanes) for offset, lanes in accesses)
        borders = self._borders(inside, {loop.var for loop, _ in steps})
        return Sweep(tuple(steps), tuple(starts), tuple(borders))

    def _borders(self, inside: Expr, free: set[Var]) -> Iterator[tuple[Var | None, int, Index]]:
        if isinstance(inside, Call) and inside.op == "and":
            for part in inside.operands:
                yield from self._borders(part, free)
        elif inside is not TRUE:
            if not isinstance(inside, NonNegative):
                raise ScheduleError(f"{inside} is no border that a load can pad")
            margin = inside.operands[0]
            moving = [loop.var for loop in self.loops if loop.var in variables_of(margin)]
            signs = [stride_of(margin, var) for var in moving if var in free]
            if signs not in ([], [1], [-1]) or len(signs) != len(moving):
                raise ScheduleError(f"{inside} is no border that a load can pad")
            yield next(iter(moving), None), 1 if signs == [1] else -1, self.at_start(margin)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Merges axes into the fewest that cover the same entries, by the first operand's stride.

    The least stride comes first.
    """
    result: list[Axis] = []
    for axis in sorted((x for x in axes if x.extent > 1), key=lambda x: x.strides):
        for position, inner in enumerate(result):
            follows = axis.strides == tuple(stride * inner.extent for stride in inner.strides)
            if follows and not any((*axis[2:], *inner[2:])):
                result[position] = Axis(axis.extent * inner.extent, inner.strides)
                break
        else:
            result.append(axis)
    return result
