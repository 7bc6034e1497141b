"""Shares memory between buffers that are not in use at the same time."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from tensorkiln.ir.index import Index, maximum, round_up
from tensorkiln.ir.loops import PARALLEL, SCRATCH, Allocate, For, Statement, children
from tensorkiln.runtime.abi import ALIGNMENT


class Arena:
    """Hands out offsets in the order of a program, by best fit."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self._alignment = alignment
        self.size = 0
        self.requested = 0
        self._gaps: list[tuple[int, int]] = []
        """Free (start, end) ranges, in order, with no two adjacent."""
        self._ends: dict[int, int] = {}

    def take(self, size: int) -> int:
        size, start, gap = self._fit(size)
        self.requested += size
        if gap:
            position = self._gaps.index(gap)
            self._gaps[position : position + 1] = [(start + size, gap[1])] * (start + size < gap[1])
        self._ends[start] = start + size
        self.size = max(self.size, start + size)
        return start

    def growth(self, size: int, most_bytes: int) -> int | None:
        """Says how much `take` would add, or None if only a lone buffer may go that far."""
        size, start, _ = self._fit(size)
        added = max(start + size - self.size, 0)
        return None if added and start and start + size >= most_bytes else added

    def _fit(self, size: int) -> tuple[int, int, tuple[int, int] | None]:
        """Returns the aligned size, its start, and the gap that it begins in."""
        size = -(-max(size, 1) // self._alignment) * self._alignment
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        last = [gap for gap in self._gaps[-1:] if gap[1] == self.size]
        gap = min(fitting or last, key=lambda gap: gap[1] - gap[0], default=None)
        return size, gap[0] if gap else self.size, gap

    def release(self, start: int) -> None:
        end = self._ends.pop(start)
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


class Arenas:
    """Plans as many arenas as keep each below `most_bytes`, or as large as one buffer."""

    def __init__(self, alignment: int = ALIGNMENT, most_bytes: int | None = None) -> None:
        self._alignment, self._most_bytes = alignment, most_bytes
        self.each = [Arena(alignment)]

    @property
    def size(self) -> int:
        return sum(arena.size for arena in self.each)

    @property
    def requested(self) -> int:
        return sum(arena.requested for arena in self.each)

    def take(self, size: int) -> tuple[int, int]:
        """Returns the number of an arena, and an offset in it."""
        number = 0
        if self._most_bytes is not None:
            # The smallest of those that grow least, so that large ones stay free.
            offers = [
                (growth, arena.size, number)
                for number, arena in enumerate(self.each)
                if (growth := arena.growth(size, self._most_bytes)) is not None
            ]
            number = min(offers)[-1] if offers else len(self.each)
            self.each += [Arena(self._alignment)] * (not offers)
        return number, self.each[number].take(size)

    def release(self, number: int, start: int) -> None:
        self.each[number].release(start)


class Workspace(NamedTuple):
    """Counts the scratch bytes of a kernel: first the shared ones, and then each thread's."""

    shared: Index
    per_thread: Index


def buffer_bytes(allocation: Allocate) -> Index:
    return round_up(allocation.storage.size * allocation.tensor.dtype.size, ALIGNMENT)


def workspace_of(statement: Statement, threaded: bool = False) -> Workspace:
    """Returns the scratch bytes that a statement needs, with buffers stacked as they nest."""
    threaded = threaded or (isinstance(statement, For) and statement.kind is PARALLEL)
    inner = [workspace_of(child, threaded) for child in children(statement)]
    shared = maximum(0, *(part.shared for part in inner))
    per_thread = maximum(0, *(part.per_thread for part in inner))
    if isinstance(statement, Allocate) and statement.scope is SCRATCH:
        if threaded:
            return Workspace(shared, per_thread + buffer_bytes(statement))
        return Workspace(shared + buffer_bytes(statement), per_thread)
    return Workspace(shared, per_thread)
