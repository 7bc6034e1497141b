"""Converts operators whose weights have a few bits each, and a scale for each block.

Both become a blocked DequantizeLinear and its reader, so the weights stay packed.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, INT64, UINT2, UINT4, UINT8
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_at_least, expect_one_of, expect_rank
from tensorkiln.frontend.converters.matmul import matmul
from tensorkiln.frontend.converters.microsoft.common import microsoft, plus, refuse
from tensorkiln.frontend.converters.quantised import dequantize_linear
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import Shape, ceil_div, product, replaced

_CODE_TYPES = {2: UINT2, 4: UINT4, 8: UINT8}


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
        codes = b.apply("unpack", flat, dtype=_CODE_TYPES[bits], shape=padded)
    return b.slice(codes, {len(rows): (0, 1, length)})


def _zero_codes(b: OnnxBuilder, packed: Value | None, bits: int, shape: Shape) -> Value:
    """Reads packed zero points, or gives the middle code if there are none."""
    if packed is None:
        return b.constant(1 << (bits - 1), _CODE_TYPES[bits])
    return _codes(b, packed, "zero_points", bits, shape)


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
    """Converts MatMulNBits.

    `accuracy_level` is the least precision that will do for `x`, so float32 meets every level.
    """
    refuse(weight_prepacked=weight_prepacked)
    expect_one_of(bits, "bits", *_CODE_TYPES)
    expect_one_of(accuracy_level, "accuracy_level", 0, 1, 2, 3, 4)
    expect_at_least(1, "K and N", K, N)
    _expect_block_size(block_size)
    expect_rank(x, "A", 1, or_more=True)
    b.require(equal(x.shape[-1], K, "A has ", x.shape[-1], f" columns, but K is {K}"))
    if packed.size == 0:
        raise UnsupportedError("an empty B is not supported")

    blocks = ceil_div(K, block_size)
    codes = b.slice(_codes(b, packed, "B", bits, (N, blocks * block_size)), {1: (0, 1, K)})
    scales = _shaped(b, scales, "scales", (N, blocks))
    if zeros and zeros.dtype.is_float:
        # They need not be whole numbers, so the codes are centred as floats.
        zeros = b.cast(_shaped(b, zeros, "zero_points", (N, blocks)), FLOAT32)
        codes = b.cast(codes, FLOAT32)
    else:
        zeros = _zero_codes(b, zeros, bits, (N, blocks))

    operands = [b.transpose(each, (1, 0)) if each.rank else each for each in (codes, scales, zeros)]
    if groups and not _are_in_order(groups := _shaped(b, groups, "g_idx", (K,)), block_size):
        operands[1:] = (b.apply("gather", p, groups, axis=0) if p.rank else p for p in operands[1:])
        block_size = 1
    weights = dequantize_linear(b, *operands, axis=0, block_size=block_size)
    return plus(b, matmul(b, x, weights), bias)


def _gathered_or_zero(b: OnnxBuilder, table: Value, indices: Value, axis: int) -> Value:
    """Gathers along `axis`, with zeros for an index that is out of range."""
    extent = table.shape[axis]
    indices = b.cast(indices, INT64)
    is_inside = b.apply("and", b.apply("le", -extent, indices), b.apply("lt", indices, extent))
    found = b.apply("gather", table, b.apply("select", is_inside, indices, 0), axis=axis)
    is_inside = b.reshape(is_inside, indices.shape + (1,) * (table.rank - 1 - axis))
    return b.apply("select", is_inside, found, 0)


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
        expect_one_of(bits, "bits", *_CODE_TYPES)
        if gather_axis != 0 or not 0 < axis == data.rank - 1:
            raise ModelError("uint8 data needs gather_axis 0, and a later, last quantize_axis")
        data = _codes(b, data, "data", bits, (*data.shape[:-1], data.shape[-1] * (8 // bits)))
        zeros = _zero_codes(b, zeros, bits, scales.shape)
    elif data.dtype.is_float:
        if zeros:
            raise ModelError(f"{data.dtype} data cannot have zero_points")
        block_size = block_size or max(1, *b.fixed_shape((data.shape[axis],), "a block's size"))
        scales = b.broadcast(scales, replaced(data.shape, axis, scales.shape[axis]))
    else:
        expect_one_of(bits, f"bits, for {data.dtype} data,", 4)
    table = dequantize_linear(b, data, scales, zeros, axis=axis, block_size=block_size)
    return _gathered_or_zero(b, table, indices, gather_axis)
