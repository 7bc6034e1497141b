"""Expresses a 3x3 convolution of stride 1 by Winograd's method.

F(m, 3) computes an m by m tile from (m + 2)**2 products for each pair of channels. It interpolates
at zero, at pairs of opposite points, and at infinity. Each transform is written out as sums that
share their even and odd halves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorkiln.ir.expr import Expr, call, choose, const
from tensorkiln.ir.index import Index, ceil_div, product, ravel, replaced, unravel
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.movement import padded
from tensorkiln.ops.window import Window

_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
"""Points near 1 and its reciprocal lose a few times less precision than the usual 1 and 2."""

Transform = Callable[[Sequence[Expr]], Sequence[Expr]]


def _fma(factor: float, x: Expr, y: Expr) -> Expr:
    return y + x if factor == 1 else y - x if factor == -1 else call("fma", x, factor, y)


def _input_transform(d: Sequence[Expr]) -> list[Expr]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    a, b = _PAIRS[4]
    ends = [_fma(a * a * b * b, d[j], _fma(-a * a - b * b, d[j + 2], d[j + 4])) for j in (0, 1)]
    middle = []
    for point, other in ((a, b), (b, a)):
        even, odd = _fma(-other * other, d[2], d[4]), _fma(-other * other, d[1], d[3])
        middle += [_fma(point, odd, even), _fma(-point, odd, even)]
    return [ends[0], *middle, ends[1]]


def _scaled_points(tile: int) -> list[tuple[float, float]]:
    points = [0.0, *(sign * point for point in _PAIRS[tile] for sign in (1, -1))]
    return [(p, 1 / math.prod(p - q for q in points if q != p)) for p in points]


def _filter_matrix(tile: int) -> list[tuple[float, float, float]]:
    return [*((k, k * p, k * p * p) for p, k in _scaled_points(tile)), (0, 0, 1)]


def _filter_transform(tile: int, g: Sequence[Expr]) -> list[Expr]:
    finite = [(g[0] + g[1] * p + g[2] * (p * p)) * k for p, k in _scaled_points(tile)]
    return [*finite, g[2]]


def _fused_filter_transform(tile: int, g: Sequence[Expr]) -> list[Expr]:
    """Transforms a filter in the fewest instructions, for those transformed on each run."""
    first, *pairs, _ = _filter_matrix(tile)
    results = [g[0] * first[0]]
    for low, middle, top in pairs[::2]:
        even = _fma(top, g[2], g[0] * low)
        results += [_fma(middle, g[1], even), _fma(-middle, g[1], even)]
    return [*results, g[2]]


def _filter_row(tile: int, row: Index, g: Sequence[Expr]) -> Expr:
    """Returns one row of a filter's transform.

    Choosing its factors spares a loop over rows from computing the other rows.
    """
    columns = zip(*_filter_matrix(tile), strict=True)
    low, middle, top = (choose(row, [const(x, g[0].dtype) for x in each]) for each in columns)
    return call("fma", g[2], top, call("fma", g[1], middle, g[0] * low))


def _output_transform(m: Sequence[Expr]) -> list[Expr]:
    tile = len(m) - 2
    results = []
    for power in range(tile):
        total = m[0] if power == 0 else m[-1] if power == tile - 1 else None
        for pair, point in enumerate(_PAIRS[tile]):
            plus, minus = m[1 + 2 * pair], m[2 + 2 * pair]
            half = plus - minus if power % 2 else plus + minus
            total = half * point**power if total is None else _fma(point**power, half, total)
        assert total is not None
        results.append(total)
    return results


def _along(name: str, x: Tensor, axis: int, count: int, transform: Transform) -> Tensor:
    """Applies a transform with `count` results to each line of `x` along an axis."""
    length = x.shape[axis]
    assert isinstance(length, int)

    def element(i: Indices) -> Expr:
        return choose(i[axis], transform([x[replaced(i, axis, j)] for j in range(length)]))

    return compute(name, replaced(x.shape, axis, count), element)


def _filters(w: Tensor, tile: int, on_each_run: bool) -> Tensor:
    span = tile + 2
    taps = compute("taps", (3, 3, w.shape[0], w.shape[1]), lambda i: w[i[2], i[3], i[0], i[1]])
    if not on_each_run:
        transform = partial(_filter_transform, tile)
        return _along(
            "filters", _along("half_filters", taps, 0, span, transform), 1, span, transform
        )
    half = compute(
        "half_filters",
        replaced(taps.shape, 0, span),
        lambda i: _filter_row(tile, i[0], [taps[replaced(i, 0, j)] for j in range(3)]),
    )
    return _along("filters", half, 1, span, partial(_fused_filter_transform, tile))


def point_products(spread: Tensor, filters: Tensor) -> Tensor:
    """Multiplies the transformed tiles by the transformed filters, as a matrix at each point."""
    return reduce(
        "sums",
        (*spread.shape[:3], filters.shape[2]),
        spread.shape[3:],
        lambda i, k: spread[(*i[:3], *k)] * filters[i[0], i[1], i[3], k[0]],
    )


def winograd_conv(
    x: Tensor,
    w: Tensor,
    *,
    tile: int,
    on_each_run: bool,
    multiply: Callable[[Tensor, Tensor], Tensor],
    groups: int,
    **attributes: Any,
) -> Tensor:
    """Convolves in stages that each have the axes (y, x, tile, channel)."""
    window, span = Window(w.shape[2:], **attributes), tile + 2
    height, width = window.output_shape(x)
    down, across = ceil_div(height, tile), ceil_div(width, tile)
    spare: tuple[Index, ...] = (down * tile - height, across * tile - width)
    after = [a + b for a, b in zip(window.after, spare, strict=True)]
    source = padded(x, (0, 0, *window.before), (0, 0, *after), 0)

    grid = (x.shape[0], down, across)

    def patch(i: Indices) -> Expr:
        image, row, column = unravel(i[2], grid)
        return source[image, i[3], row * tile + i[0], column * tile + i[1]]

    patches = compute("patches", (span, span, product(grid), x.shape[1]), patch)
    half_spread = _along("half_spread", patches, 0, span, _input_transform)
    spread = _along("spread", half_spread, 1, span, _input_transform)

    sums = multiply(spread, _filters(w, tile, on_each_run))
    products = compute("products", sums.shape, lambda i: sums[i])
    half_tiles = _along("half_tiles", products, 0, tile, _output_transform)
    tiles = _along("tiles", half_tiles, 1, tile, _output_transform)

    def element(i: Indices) -> Expr:
        return tiles[
            i[2] % tile, i[3] % tile, ravel((i[0], i[2] // tile, i[3] // tile), grid), i[1]
        ]

    return compute("conv", (x.shape[0], w.shape[0], height, width), element)
