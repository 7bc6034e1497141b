"""Pools over regions of interest in (batch, channel, height, width) images."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorkiln.base.dtypes import INT64
from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import Expr, call, cast, from_index, in_range, select, to_index
from tensorkiln.ir.index import Index, minimum, product
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.resize import clamped
from tensorkiln.ops.scatter import same_shape

_MOST_SPARE_SAMPLES = 1024
"""How far a bin's samples along an axis may outnumber the image's pixels, which bounds the work."""


@contextmanager
def _image(r: RoutineBuilder, x: Tensor, number: Expr) -> Iterator[Index]:
    """Yields a checked batch index. One outside the batch skips the block, and fails the run."""
    batch = to_index(r.let(number))
    with r.when(~in_range(batch, x.shape[0])):
        r.fail("batch index ", number, " is out of range for a batch of ", x.shape[0])
    with r.otherwise():
        yield batch


class _Bin(NamedTuple):
    """Describes a bin along one axis."""

    start: Expr
    size: Expr
    samples: Index


def _neighbours(r: RoutineBuilder, at: Expr, extent: Index) -> list[tuple[Index, Expr]]:
    """Returns the two pixels around a coordinate, and their weights."""
    inside = call("min", call("max", at, 0), extent - 1)
    below = r.index(from_index(clamped(to_index(inside), extent)))
    fraction = r.let(inside - below)
    return [(below, 1 - fraction), (minimum(below + 1, extent - 1), fraction)]


def _alignable(x: Tensor, regions: Tensor, batches: Tensor, **_: Any) -> Iterator[Requirement]:
    yield from same_shape("the regions", regions.shape, (batches.shape[0], 4))
    for extent in x.shape[2:]:
        yield at_least(extent, 1, "an empty image has no regions")


@operator(Kind.OPAQUE, requirements=_alignable)
def roi_align(
    x: Tensor,
    regions: Tensor,
    batches: Tensor,
    *,
    size: tuple[int, int],
    op: str,
    samples: int,
    scale: float,
    half_pixel: bool,
) -> tuple[Tensor, ...]:
    """Pools each bin of each region from a grid of bilinear samples.

    There is about one sample a pixel if `samples` is 0. With `op` as `add` it averages them. With
    `max` it takes the largest of the samples' weighted corners, as ONNX's tests do.
    """
    r, channels, extents = RoutineBuilder("roi_align"), x.shape[1], x.shape[2:]
    y = r.output((regions.shape[0], channels, *size), x.dtype)

    def bin_of(region: Index, axis: int, position: Index) -> _Bin:
        start, end = (regions[region, k - axis] * scale - 0.5 * half_pixel for k in (1, 3))
        step = r.let((end - start if half_pixel else call("max", end - start, 1)) / size[axis])
        count: Index = samples
        if not samples:
            wanted = call("max", cast(call("ceil", step), INT64), 0)
            is_bounded = wanted <= extents[axis] + _MOST_SPARE_SAMPLES
            with r.when(~is_bounded):
                r.fail("region ", region, " is far larger than the image")
            count = r.index(select(is_bounded, wanted, 0))
        return _Bin(r.let(start + step * position), step, count)

    with r.rows((regions.shape[0], *size), 16 * channels) as (region, *position):
        totals = r.scratch([channels], x.dtype)
        bins = [bin_of(region, axis, at) for axis, at in enumerate(position)]
        count = from_index(product(each.samples for each in bins), x.dtype)
        with r.elements([channels]) as c:
            r.store(totals, c, select(count > 0, 0 if op == "add" else -math.inf, count))
        with _image(r, x, batches[region]) as batch, r.nest([b.samples for b in bins]) as sample:
            row, column = (
                r.let(each.start + (from_index(k, x.dtype) + 0.5) * each.size / each.samples)
                for each, k in zip(bins, sample, strict=True)
            )
            is_outside = (row < -1) | (row > extents[0]) | (column < -1) | (column > extents[1])
            corners = list(
                itertools.product(
                    _neighbours(r, row, extents[0]), _neighbours(r, column, extents[1])
                )
            )
            with r.elements([channels]) as c:
                terms = (x[batch, c[0], i, j] * (u * v) for (i, u), (j, v) in corners)
                value = select(is_outside, 0, functools.reduce(functools.partial(call, op), terms))
                r.store(totals, c, call(op, totals[c], value))
        with r.elements([channels]) as c:
            pooled = totals[c] / call("max", count, 1) if op == "add" else totals[c]
            r.store(y, (region, *c, *position), pooled)
    return r.finish()


def _poolable(x: Tensor, regions: Tensor, **_: Any) -> Iterator[Requirement]:
    return same_shape("the regions", regions.shape, (regions.shape[0], 5))


@operator(Kind.OPAQUE, requirements=_poolable)
def roi_pool(
    x: Tensor, regions: Tensor, *, size: tuple[int, int], scale: float
) -> tuple[Tensor, ...]:
    """Takes the largest of each bin's whole pixels, or 0 if it has none.

    A region's batch comes first.
    """
    r, channels = RoutineBuilder("roi_pool"), x.shape[1]
    y = r.output((regions.shape[0], channels, *size), x.dtype)

    def rounded(value: Expr) -> Expr:
        return call("trunc", value + select(value < 0, -0.5, from_index(1, x.dtype) / 2))

    def span(region: Index, axis: int, position: Index) -> tuple[Index, Index]:
        start, end = (rounded(regions[region, k - axis] * scale) for k in (2, 4))
        step = call("max", end - start + 1, 1) / size[axis]
        bounds = call("floor", step * position), call("ceil", step * (position + 1))
        first, stop = (
            r.index(from_index(clamped(to_index(start + bound), x.shape[2 + axis] + 1)))
            for bound in bounds
        )
        return first, stop - first

    with r.rows((regions.shape[0], *size), 16 * channels) as (region, *position):
        (top, height), (left, width) = (span(region, *pair) for pair in enumerate(position))
        is_empty = from_index(minimum(height, width)) < 1
        with r.elements([channels]) as c:
            nothing = from_index(0, x.dtype)
            r.store(y, (region, *c, *position), select(is_empty, nothing, -math.inf))
        with (
            _image(r, x, cast(regions[region, 0], INT64)) as batch,
            r.nest([height, width]) as (i, j),
            r.elements([channels]) as c,
        ):
            at = (region, *c, *position)
            r.store(y, at, call("max", y[at], x[batch, c[0], top + i, left + j]))
    return r.finish()
