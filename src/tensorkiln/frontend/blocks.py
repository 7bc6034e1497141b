"""Gives block-quantised weights one form in the graph, however the model spells them."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT16, FLOAT32, UINT8
from tensorkiln.frontend.checks import axis_of
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.encoding import constants_behind, decoded
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.sub_byte import PackedArray
from tensorkiln.ops.blocks import CODE_TYPES, SHORTEST_BLOCK, BlockFormat

_ROW_BITS = 24
"""The standard allows no rounding, so a chunk's largest element keeps all the bits of a float32."""


def block_weights(
    b: Builder, packed: Value, scales: Value, zeros: Value | None, form: BlockFormat, depth: Index
) -> Value:
    """Decodes a row of bytes for each column of a product, to float32."""
    parameters = (_narrowest(b, x) for x in (scales, zeros) if x)
    return b.apply("block_weights", packed, *parameters, depth=depth, **form._asdict())


def _narrowest(b: Builder, parameter: Value) -> Value:
    """Makes a known parameter a constant of bytes or, where that is exact, of float16."""
    if constants_behind([parameter]) is None:
        return parameter
    values = decoded(parameter)
    if parameter.dtype.is_integer:
        return b.constant(values, UINT8)
    with np.errstate(over="ignore"):
        halves = values.astype(FLOAT16.numpy)
    return b.constant(halves) if np.array_equal(halves, values) else parameter


def dequantised_matrix(
    b: Builder, q: Value, scale: Value, zero: Value | None, axis: int, block: int
) -> Value | None:
    """Repacks the operands of a blocked DequantizeLinear, if they are a matrix of weights."""
    operands = [x for x in (q, scale, zero) if x]
    bits, is_block = q.dtype.bits, block >= SHORTEST_BLOCK and block.bit_count() == 1
    if not (is_block and q.dtype.is_integer and bits in CODE_TYPES and scale.dtype is FLOAT32):
        return None
    if any(x.rank != 2 or x.size == 0 for x in operands) or constants_behind(operands) is None:
        return None
    turn = (1, 0) if axis_of(axis, 2) == 0 else (0, 1)
    codes, scales, *given = (decoded(x).transpose(turn) for x in operands)
    columns, depth = codes.shape
    if any(x.shape != (columns, -(-depth // block)) for x in (scales, *given)):
        return None  # The general path reports it.

    middle, lowest = 1 << (bits - 1), int(q.dtype.lowest)
    zeros = (given[0].astype(np.int16) if given else np.zeros(scales.shape, np.int16)) - lowest
    unsigned = np.zeros((columns, scales.shape[1] * block), np.uint8)
    unsigned[:, :depth] = codes.view(np.uint8) ^ -lowest
    if bits < 8:
        unsigned = PackedArray.of(unsigned.view(CODE_TYPES[bits].numpy)).bytes
    weights = block_weights(
        b,
        b.constant(unsigned.reshape(columns, -1)),
        b.constant(scales),
        None if (zeros == middle).all() else b.constant(zeros, UINT8),
        BlockFormat(bits, block, _ROW_BITS),
        depth,
    )
    return b.apply("transpose", weights, order=turn) if turn[0] else weights
