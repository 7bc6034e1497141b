"""Loads lanes that are not adjacent by plain loads and shuffles, as a gather is far slower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.codegen.llvm.writer import Register, Writer
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import Index

_WIDEST_SQUARE = 16
_MOST_RUNS = 4

Read: TypeAlias = Callable[[Index, int], Register]
"""Loads a count of adjacent elements from an offset."""


def column_of_square(
    w: Writer, read: Read, first: Index, side: Index, count: int, size: Index
) -> Register | None:
    """Loads a column of a small buffer of `size` elements.

    LLVM shares the shuffles between columns.
    """
    if not isinstance(first, int) or not isinstance(side, int):
        return None
    if not count <= side <= _WIDEST_SQUARE or side & (side - 1):
        return None
    corner, column = first - first % side, first % side
    if corner < 0 or not is_nonnegative(size - corner - count * side):
        return None
    rows = [read(start, side) for start in range(corner, corner + count * side, side)]
    while len(rows) > 1:
        picked, pairs = range(column % 2, 2 * side, 2), zip(rows[::2], rows[1::2], strict=True)
        rows, column = [w.shuffle(a, picked, b) for a, b in pairs], column // 2
    return w.shuffle(rows[0], range(column, side, side // count))


def from_runs(w: Writer, read: Read, places: Sequence[Index]) -> Register | None:
    """Loads lanes from a few runs of elements: a reversal, a repeat or an interleaving."""
    distances = [distance for place in places if isinstance(distance := place - places[0], int)]
    used = set(distances)
    starts = sorted(distance for distance in used if distance - 1 not in used)
    if len(distances) < len(places) or len(starts) > _MOST_RUNS:
        return None
    result, count = None, len(places)
    for start in starts:
        length = next(n for n in range(1, count + 1) if start + n not in used)
        own = [0 <= distance - start < length for distance in distances]
        picks = [
            (distance - start) * is_own for distance, is_own in zip(distances, own, strict=True)
        ]
        spread = w.shuffle(read(places[0] + start, length), picks)
        merged = [lane + count * is_own for lane, is_own in enumerate(own)]
        result = w.shuffle(result, merged, spread) if result else spread
    return result
