"""Converts operators whose weights have a few bits each, and a scale for each block.

Both become a view that decodes the weights and its reader, so the weights stay packed.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import INT64, UINT8
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.blocks import block_weights
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_at_least, expect_one_of, expect_rank
from tensorkiln.frontend.converters.matmul import matmul
from tensorkiln.frontend.converters.microsoft.common import microsoft, plus, refuse, sized
from tensorkiln.frontend.converters.quantised import dequantize_linear
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import Shape, ceil_div, product, replaced
from tensorkiln.ops.blocks import CODE_TYPES, BlockFormat

_ROW_BITS = {0: 32, 1: 32, 2: 16, 3: 16, 4: 8}
"""The least precision that each `accuracy_level` allows for the activations."""


def _expect_block_size(block_size: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"block_size must be a power of two from 16 up, not {block_size}")


def _shaped(b: OnnxBuilder, x: Value, what: str, shape: Shape) -> Value:
    """Gives an operand its shape. Older files store it flat."""
    count = product(shape)
    b.require(equal(x.size, count, f"{what} has ", x.size, " elements in place of ", count))
    return b.reshape(x, shape)


def _codes(b: OnnxBuilder, packed: Value, what: str, bits: int, shape: Shape) -> Value:
    """Reads codes of this shape from bytes, in which each row starts a new byte."""
    *rows, length = shape
    per_byte = 8 // bits
    width = ceil_div(length, per_byte)
    codes = _shaped(b, packed, what, (*rows, width))
    if per_byte > 1:
        flat, padded = b.reshape(codes, (codes.size,)), (*rows, width * per_byte)
        codes = b.apply("unpack", flat, dtype=CODE_TYPES[bits], shape=padded)
    return b.slice(codes, {len(rows): (0, 1, length)})


def _are_in_order(groups: Value, block_size: int) -> bool:
    """Says whether `g_idx` is known to put each column in the block that it has anyway."""
    data = groups.data
    return data is not None and np.array_equal(data, np.arange(data.size) // block_size)


@microsoft("MatMulNBits")
def matmul_n_bits(
    b: OnnxBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
    weight_prepacked: int,
) -> Value:
    refuse(weight_prepacked=weight_prepacked)
    expect_one_of(bits, "bits", *CODE_TYPES)
    expect_one_of(accuracy_level, "accuracy_level", *_ROW_BITS)
    expect_at_least(1, "K and N", K, N)
    _expect_block_size(block_size)
    expect_rank(x, "A", 1, or_more=True)
    b.require(equal(x.shape[-1], K, "A has ", x.shape[-1], f" columns, but K is {K}"))
    if packed.size == 0:
        raise UnsupportedError("an empty B is not supported")

    blocks = ceil_div(K, block_size)
    packed = _shaped(b, packed, "B", (N, blocks * block_size * bits // 8))
    scales = _shaped(b, scales, "scales", (N, blocks))
    if zeros and zeros.dtype.is_float:
        zeros = _shaped(b, zeros, "zero_points", (N, blocks))
    elif zeros:
        zeros = _codes(b, zeros, "zero_points", bits, (N, blocks))
    if groups and not _are_in_order(groups := _shaped(b, groups, "g_idx", (K,)), block_size):
        scales, block_size = b.apply("gather", scales, groups, axis=1), 1
        zeros = zeros and b.apply("gather", zeros, groups, axis=1)
    form = BlockFormat(bits, block_size, _ROW_BITS[accuracy_level])
    weights = block_weights(b, packed, scales, zeros, form, K)
    return plus(b, matmul(b, x, b.transpose(b.cast(weights, x.dtype), (1, 0))), bias)


def _gathered_or_zero(b: OnnxBuilder, table: Value, indices: Value, axis: int) -> Value:
    """Gathers along `axis`, with zeros for an index that is out of range."""
    extent = table.shape[axis]
    indices = b.cast(indices, INT64)
    is_inside = b.apply("and", b.apply("le", -extent, indices), b.apply("lt", indices, extent))
    found = b.apply("gather", table, b.apply("select", is_inside, indices, 0), axis=axis)
    is_inside = b.reshape(is_inside, indices.shape + (1,) * (table.rank - 1 - axis))
    return b.apply("select", is_inside, found, 0)


def _table(
    b: OnnxBuilder, packed: Value, scales: Value, zeros: Value | None, bits: int, block: int
) -> Value:
    """Decodes bytes along their last axis, as a product would decode the same weights."""
    *rows, width = packed.shape
    depth = width * (8 // bits)
    shape = (product(rows), ceil_div(depth, block))
    scales = b.reshape(sized(b, scales, "scales", (*rows, shape[1])), shape)
    zeros = zeros and _codes(b, zeros, "zero_points", bits, shape)
    packed = b.reshape(packed, (shape[0], width))
    table = block_weights(b, packed, scales, zeros, BlockFormat(bits, block, 32), depth)
    return b.reshape(b.cast(table, scales.dtype), (*rows, depth))


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    b: OnnxBuilder,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Value:
    """Converts GatherBlockQuantized. Only uint8 data has a shape that counts bytes."""
    gather_axis, axis = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    expect_rank(scales, "scales", data.rank)
    if block_size or not data.dtype.is_float:
        _expect_block_size(block_size)
    if data.dtype is UINT8:
        expect_one_of(bits, "bits", *CODE_TYPES)
        if gather_axis != 0 or not 0 < axis == data.rank - 1:
            raise ModelError("uint8 data needs gather_axis 0, and a later, last quantize_axis")
        return _gathered_or_zero(b, _table(b, data, scales, zeros, bits, block_size), indices, 0)
    if data.dtype.is_float:
        if zeros:
            raise ModelError(f"{data.dtype} data cannot have zero_points")
        block_size = block_size or max(1, *b.fixed_shape((data.shape[axis],), "a block's size"))
        scales = b.broadcast(scales, replaced(data.shape, axis, scales.shape[axis]))
    else:
        expect_one_of(bits, f"bits, for {data.dtype} data,", 4)
    table = dequantize_linear(b, data, scales, zeros, axis=axis, block_size=block_size)
    return _gathered_or_zero(b, table, indices, gather_axis)
