"""Evaluates indices at a few fixed points, to refute a claim before a proof searches for it.

A search that fails is far slower than one that succeeds. A wrong refutation would lose a proof, but
could never make a false one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from operator import floordiv, mod, mul
from typing import NamedTuple

from tensorkiln.ir.index import Extremum, FloorDiv, Index, Mod, Product, Sum, Symbol, SymInt, Var

_POINTS = 12
_SIZES = (1, 2, 7, 37, 224, 613, 1024, 3001)
_EVERY_POINT = (1 << _POINTS) - 1


class _Samples(NamedTuple):
    values: tuple[int, ...]
    impossible: int = 0
    """A bit for each point at which it has no value, as in a loop that does not run."""


def is_seen_above(index: SymInt, bound: int, facts: Iterable[SymInt]) -> bool:
    """Says whether an index exceeds a bound at some point where none of the facts is negative."""
    values, impossible = _samples(index)
    points = _points_where(value > bound for value in values) & ~impossible
    for fact in facts if points else ():
        points &= _points_that_satisfy(fact)
    return points != 0


def _points_where(conditions: Iterable[bool]) -> int:
    return sum(1 << point for point, holds in enumerate(conditions) if holds)


@lru_cache(maxsize=1 << 10)
def _points_that_satisfy(fact: SymInt) -> int:
    values, impossible = _samples(fact)
    return _points_where(value >= 0 for value in values) & ~impossible


@lru_cache(maxsize=1 << 14)
def _samples(index: Index) -> _Samples:
    if isinstance(index, int):
        return _Samples((index,) * _POINTS)
    if isinstance(index, Symbol):
        sizes = (_SIZES[choice % len(_SIZES)] for choice in _choices(index))
        return _Samples(tuple(min(max(size, index.low), index.high) for size in sizes))
    if isinstance(index, Var):
        return _iterations(index)
    if not isinstance(index, Sum | Product | FloorDiv | Mod | Extremum):
        return _Samples((0,) * _POINTS, _EVERY_POINT)  # It is read from data.
    operands, impossible = [], 0
    for values, excluded in map(_samples, index.operands):
        operands.append(values)
        impossible |= excluded
    points = zip(*operands, strict=True)
    results: Iterable[int]
    if isinstance(index, Sum):
        results = [sum(map(mul, point, index.factors), index.constant) for point in points]
    elif isinstance(index, Product):
        results = map(math.prod, points)
    elif isinstance(index, Extremum):
        results = map(max if index.sign > 0 else min, points)
    else:
        divide = floordiv if isinstance(index, FloorDiv) else mod
        results = [divide(dividend, max(divisor, 1)) for dividend, divisor in points]
        impossible |= _points_where(divisor < 1 for divisor in operands[1])
    return _Samples(tuple(results), impossible)


def _iterations(var: Var) -> _Samples:
    """Samples a loop mostly at its ends, which is where claims about it fail."""
    extents, impossible = _samples(var.extent)
    values = (
        (0, extent - 1, extent - 1, extent // 2)[choice % 4]
        for extent, choice in zip(extents, _choices(var), strict=True)
    )
    return _Samples(tuple(values), impossible | _points_where(extent < 1 for extent in extents))


def _choices(variable: SymInt) -> list[int]:
    """Returns an arbitrary number for each point, which is the same in every process."""
    return [variable.order >> 5 * point for point in range(_POINTS)]
