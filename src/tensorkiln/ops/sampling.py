"""Interpolates at coordinates that are themselves data."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from operator import mul
from typing import Any

from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import Expr, all_of, call, from_index, guard, in_range, to_index
from tensorkiln.ir.index import Index, maximum, minimum
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.resize import clamped, filter_weight

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _padded(index: Index, extent: Index, padding: str) -> Index:
    """Returns the index that a position reads, which only `zeros` leaves outside the axis."""
    if padding == "zeros":
        return index
    if padding == "border":
        return clamped(index, extent)
    repeats_ends = padding == "symmetric"
    period = 2 * extent - 2 * (not repeats_ends)
    phase = index % maximum(period, 1)
    return minimum(phase, period - repeats_ends - phase)


def _axis_tables(points: Tensor, extent: Index, mode: str, padding: str) -> tuple[Tensor, Tensor]:
    """Returns the position and the weight of each (batch, tap, point), which all channels share."""
    taps = _TAPS[mode]

    def coordinate(i: Indices) -> Expr:
        x = points[i[0], i[2]]
        if padding in ("zeros", "border"):
            # Nothing changes further out, and an infinity would have no fraction.
            return call("min", call("max", x, -taps), extent + taps)
        return x

    def whole(i: Indices) -> Expr:
        return call("round" if mode == "nearest" else "floor", coordinate(i))

    def position(i: Indices) -> Expr:
        return from_index(_padded(to_index(whole(i)) + i[1] - (taps - 1) // 2, extent, padding))

    def weight(i: Indices) -> Expr:
        return filter_weight(mode, coordinate(i) - whole(i) - (i[1] - (taps - 1) // 2))

    shape = (points.shape[0], taps, points.shape[1])
    return compute("positions", shape, position), compute("weights", shape, weight)


def _has_elements(x: Tensor, *points: Tensor, padding: str, **_: Any) -> Iterator[Requirement]:
    for extent in x.shape[2:] if padding != "zeros" else ():
        yield at_least(extent, 1, "an empty axis has no border to sample")


@operator(Kind.REDUCTION, requirements=_has_elements)
def sample(x: Tensor, *points: Tensor, mode: str, padding: str) -> Tensor:
    """Samples (batch, channel, ...) at a (batch, point) of coordinates for each spatial axis.

    The result is (batch, channel, point). `mode` is `nearest`, `linear` or `cubic`. `padding` is
    `zeros`, `border`, `reflect` (about the ends) or `symmetric` (about their outer edges).
    """
    extents = x.shape[2:]
    tables = [_axis_tables(p, n, mode, padding) for p, n in zip(points, extents, strict=True)]

    def term(i: Indices, k: Indices) -> Expr:
        entries = [(*table, (i[0], tap, i[2])) for table, tap in zip(tables, k, strict=True)]
        at = [to_index(positions[entry]) for positions, _, entry in entries]
        value = guard(all_of(map(in_range, at, extents)), x[(*i[:2], *at)], 0)
        if mode == "nearest":
            return value
        return value * functools.reduce(mul, (weights[entry] for _, weights, entry in entries))

    shape = (*x.shape[:2], points[0].shape[1])
    if mode == "nearest":
        return compute("sample", shape, lambda i: term(i, (0,) * len(points)))
    return reduce("sample", shape, [_TAPS[mode]] * len(points), term)
