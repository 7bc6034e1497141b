"""Expresses matrix products and convolutions as padded products, never copying a window."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.index import Index, Shape, product, ravel, unravel
from tensorkiln.ir.tensor import Indices, Tensor, compute
from tensorkiln.ops.elementwise import broadcast_indices, common_shape
from tensorkiln.ops.quantised import centred
from tensorkiln.ops.window import Window
from tensorkiln.targets.common.products import can_flatten
from tensorkiln.targets.gpu.tiles import Operand, padded_product, widest_tile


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


def matmul_as_product(a: Tensor, b: Tensor, *, flatten: bool) -> Tensor:
    shape = (*common_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    first = first_row_axis(a.shape, b.shape, flatten)
    batch, own = shape[:first], shape[first:-1]
    a_batch, b_batch = a.shape[: a.rank - 1 - len(own)], b.shape[:-2]
    rows = Operand(
        product(own),
        widest_tile(product(own)),
        lambda at, row, k: a[(*at, *unravel(row, own), k)],
        a_batch,
        lambda at: broadcast_indices(a_batch, at),
    )
    columns = Operand(
        shape[-1],
        widest_tile(shape[-1]),
        lambda at, column, k: b[(*at, k, column)],
        b_batch,
        lambda at: broadcast_indices(b_batch, (0,) * b.rank + at),
    )
    sums = padded_product(batch, rows, columns, a.shape[-1])
    return compute("matmul", shape, lambda i: sums[(*i[:first], ravel(i[first:-1], own), i[-1])])


def widest_filters(filters: Index, groups: int) -> int:
    """Returns the widest tile of filters that does not reach into the next group."""
    if groups == 1:
        return widest_tile(filters)
    assert isinstance(filters, int)
    return min(widest_tile(filters), filters & -filters)


def conv_as_product(
    x: Tensor, w: Tensor, *, channels_last: bool, groups: int, **attributes: Any
) -> Tensor:
    """Expresses a convolution as a padded product.

    The rows are the output pixels, and the depth runs through the image as memory does.
    """
    window, filters = Window(w.shape[2:], **attributes), w.shape[0] // groups
    source, pixels = window.padded(x, 0), (x.shape[0], *window.output_shape(x))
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
    rows = Operand(count, widest_tile(count), pixel, batch, lambda at: at)
    columns = Operand(
        filters, widest_filters(filters, groups), weight, (groups,), lambda at: at[:1]
    )
    sums = padded_product(batch, rows, columns, product(w.shape[1:]))

    def result(i: Indices) -> Expr:
        at = (i[0], *i[2:])
        group, column = (0, i[1]) if groups == 1 else (i[1] // filters, i[1] % filters)
        return sums[(group, *at[:first], ravel(at[first:], pixels[first:]), column)]

    return compute("conv", (x.shape[0], w.shape[0], *pixels[1:]), result)


def with_integers(name: str, form: Callable[..., Tensor]) -> Mapping[str, Compute]:
    """Returns the alternatives for an operator and for its quantised counterpart."""

    def quantised(
        a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, **attributes: Any
    ) -> Tensor:
        return form(centred("left", a, a_zero), centred("right", b, b_zero), **attributes)

    return {name: form, f"integer_{name}": quantised}
