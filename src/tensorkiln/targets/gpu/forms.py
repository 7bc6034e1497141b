"""Expresses matrix products and convolutions as padded products, never copying a window.

Both operands are padded with zeros to whole tiles, in the expression, so that only their loads and
the final stores have tails.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.ir.expr import Expr, Operand, guard, in_range
from tensorkiln.ir.index import Index, Shape, product, ravel, round_up, unravel
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.elementwise import broadcast_indices, common_shape
from tensorkiln.ops.window import Window
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.products import can_flatten

DEPTH = 16
_WIDEST = 128


@dataclass(frozen=True)
class ProductForm:
    """Says how far a product is padded, and what its terms are."""

    depth: int = DEPTH
    """The depth is padded to a multiple of it."""
    narrowest: int = 1
    """Of any tile."""
    term: Callable[[Expr, Expr], Expr] = operator.mul

    def widest_tile(self, extent: Index) -> int:
        """Returns the widest tile for this extent, which the width of every other tile divides."""
        if isinstance(extent, int) and (extent % _WIDEST == 0 or extent > 8 * _WIDEST):
            return _WIDEST
        return max(min(1 << (typical(extent) - 1).bit_length(), _WIDEST // 2), self.narrowest)

    def widest_filters(self, filters: Index, groups: int) -> int:
        """Returns the widest tile of filters that does not reach into the next group."""
        if groups == 1:
            return self.widest_tile(filters)
        assert isinstance(filters, int)
        return min(self.widest_tile(filters), filters & -filters)


PLAIN = ProductForm()


def padded_extent(extent: Index, widest: int) -> Index:
    # That the last tile fits is easy to prove of a sum, and hard of two quotients.
    return round_up(extent, widest) if isinstance(extent, int) else extent + widest - 1


class _Factor(NamedTuple):
    extent: Index
    widest: int
    element: Callable[[Indices, Index, Index], Expr]
    """From a position in the batch, one along `extent` and one along the depth."""
    batch: Shape
    pick: Callable[[Indices], Indices]
    """From a position in the product's batch to one in its own."""

    @property
    def padded(self) -> Index:
        return padded_extent(self.extent, self.widest)


def _padded_product(
    form: ProductForm, batch: Shape, rows: _Factor, columns: _Factor, depth: Index
) -> Tensor:
    """Builds the stages of a `ProductStages`. Both operands have the depth as their last axis."""

    def copy(name: str, operand: _Factor) -> Tensor:
        def element(i: Indices) -> Expr:
            is_inside = in_range(i[-2], operand.extent) & in_range(i[-1], depth)
            return guard(is_inside, operand.element(i[:-2], i[-2], i[-1]), 0)

        return compute(name, (*operand.batch, operand.padded, round_up(depth, form.depth)), element)

    left, right = copy("rows", rows), copy("columns", columns)

    def term(i: Indices, k: Indices) -> Expr:
        return form.term(
            left[(*rows.pick(i[:-2]), i[-2], *k)], right[(*columns.pick(i[:-2]), i[-1], *k)]
        )

    return reduce("sums", (*batch, rows.padded, columns.padded), left.shape[-1:], term)


def first_flattened(shape: Sequence[Index]) -> int:
    """Returns the first axis from which the rest can be one axis of rows.

    Earlier ones are batch.
    """
    return next(axis for axis in range(len(shape)) if can_flatten(shape[axis:]))


def first_row_axis(a: Shape, b: Shape, flatten: bool) -> int:
    """Returns the first axis of a matrix product's result that counts as rows."""
    rank = max(len(a), len(b))
    if not flatten or product(b[:-2]) != 1:
        return rank - 2
    return rank - len(a) + first_flattened(a[:-1])


def matmul_as_product(
    a: Tensor, b: Tensor, border: Operand = 0, *, flatten: bool, form: ProductForm = PLAIN
) -> Tensor:
    shape = (*common_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    first = first_row_axis(a.shape, b.shape, flatten)
    batch, own = shape[:first], shape[first:-1]
    a_batch, b_batch = a.shape[: a.rank - 1 - len(own)], b.shape[:-2]
    rows = _Factor(
        product(own),
        form.widest_tile(product(own)),
        lambda at, row, k: a[(*at, *unravel(row, own), k)],
        a_batch,
        lambda at: broadcast_indices(a_batch, at),
    )
    columns = _Factor(
        shape[-1],
        form.widest_tile(shape[-1]),
        lambda at, column, k: b[(*at, k, column)],
        b_batch,
        lambda at: broadcast_indices(b_batch, (0,) * b.rank + at),
    )
    sums = _padded_product(form, batch, rows, columns, a.shape[-1])
    return compute("matmul", shape, lambda i: sums[(*i[:first], ravel(i[first:-1], own), i[-1])])


def conv_as_product(
    x: Tensor,
    w: Tensor,
    border: Operand = 0,
    *,
    channels_last: bool,
    form: ProductForm,
    groups: int,
    **attributes: Any,
) -> Tensor:
    """Expresses a convolution as a padded product.

    The rows are the output pixels, and the depth runs through the image as memory does.
    """
    window, filters = Window(w.shape[2:], **attributes), w.shape[0] // groups
    source, pixels = window.padded(x, border), (x.shape[0], *window.output_shape(x))
    first = first_flattened(pixels)

    def tap_of(k: Index) -> Indices:
        if not channels_last:
            return unravel(k, w.shape[1:])
        *offset, channel = unravel(k, (*w.shape[2:], w.shape[1]))
        return channel, *offset

    def pixel(at: Indices, row: Index, k: Index) -> Expr:
        (image, *place), (channel, *offset) = (*at[1:], *unravel(row, pixels[first:])), tap_of(k)
        return source[(image, at[0] * w.shape[1] + channel, *window.tap(place, offset))]

    def weight(at: Indices, column: Index, k: Index) -> Expr:
        return w[(at[0] * filters + column, *tap_of(k))]

    batch, count = (groups, *pixels[:first]), product(pixels[first:])
    rows = _Factor(count, form.widest_tile(count), pixel, batch, lambda at: at)
    widest = form.widest_filters(filters, groups)
    columns = _Factor(filters, widest, weight, (groups,), lambda at: at[:1])
    sums = _padded_product(form, batch, rows, columns, product(w.shape[1:]))

    def result(i: Indices) -> Expr:
        at = (i[0], *i[2:])
        group, column = (0, i[1]) if groups == 1 else (i[1] // filters, i[1] % filters)
        return sums[(group, *at[:first], ravel(at[first:], pixels[first:]), column)]

    return compute("conv", (x.shape[0], w.shape[0], *pixels[1:]), result)
