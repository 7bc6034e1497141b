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
        size = -(-max(size, 1) // self._alignment) * self._alignment
        self.requested += size
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        last = [gap for gap in self._gaps[-1:] if gap[1] == self.size]
        gap = min(fitting or last, key=lambda gap: gap[1] - gap[0], default=None)
        start = gap[0] if gap else self.size
        if gap:
            position = self._gaps.index(gap)
            self._gaps[position : position + 1] = [(start + size, gap[1])] * (start + size < gap[1])
        self._ends[start] = start + size
        self.size = max(self.size, start + size)
        return start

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


class Workspace(NamedTuple):
    """The scratch bytes of a kernel: first the shared ones, and then each thread's."""

    shared: Index
    per_thread: Index


def buffer_bytes(allocation: Allocate) -> Index:
    return round_up(allocation.storage.size * allocation.tensor.dtype.size, ALIGNMENT)


def workspace_of(statement: Statement, threaded: bool = False) -> Workspace:
    """Buffers are stacked as they nest."""
    threaded = threaded or (isinstance(statement, For) and statement.kind is PARALLEL)
    inner = [workspace_of(child, threaded) for child in children(statement)]
    shared = maximum(0, *(part.shared for part in inner))
    per_thread = maximum(0, *(part.per_thread for part in inner))
    if isinstance(statement, Allocate) and statement.scope is SCRATCH:
        if threaded:
            return Workspace(shared, per_thread + buffer_bytes(statement))
        return Workspace(shared + buffer_bytes(statement), per_thread)
    return Workspace(shared, per_thread)
