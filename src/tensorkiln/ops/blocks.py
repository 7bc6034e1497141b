"""Defines weights of a few bits with a scale for each block, and their product in integers.

The product cuts each row of its other operand into chunks, and rounds each chunk to bytes with a
step of its own. A chunk's products then add up exactly, and are scaled once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import FLOAT32, INT8, INT32, UINT2, UINT4, UINT8, DType
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import (
    Expr,
    bitcast,
    call,
    cast,
    const,
    from_index,
    guard,
    nonnegative,
    select,
)
from tensorkiln.ir.index import Index, high, product, ravel, unravel
from tensorkiln.ir.sub_byte import code_in_byte
from tensorkiln.ir.tensor import MAX, Indices, Tensor, compute, reduce
from tensorkiln.ops.rounding import TO_INTEGER

CODE_TYPES = {2: UINT2, 4: UINT4, 8: UINT8}
ROWS, PEAKS, STEPS, BYTES, TOTALS, OFFSETS = "rows", "peaks", "steps", "bytes", "totals", "offsets"
CODES, DOTS, SUMS = "codes", "dots", "sums"

WORD = 4
"""So many bytes of a column meet as many of a row in one lane of a dot-product instruction."""
SHORTEST_BLOCK, LONGEST_CHUNK = 16, 32
_LARGEST_BYTE = 127
_FINER = 2 * _LARGEST_BYTE
"""Rounding leaves at most half a step, which the next pass spreads over a whole byte."""
_LEAST_PEAK = 2.0**-100
"""It keeps every step and its reciprocal normal."""

Widen: TypeAlias = Callable[[Expr], Expr]


@operator(Kind.VIEW, folds=False)
def block_weights(
    packed: Tensor, scales: Tensor, *zeros: Tensor, bits: int, block: int, depth: int, row_bits: int
) -> Tensor:
    """Decodes the first `depth` codes of each row of bytes, the lowest bits first.

    Each block has a scale, and a zero point that is the middle code unless they are given.
    `row_bits` is the least precision that the model allows for what is multiplied by them.
    """

    def element(i: Indices) -> Expr:
        column, k = i
        code = code_in_byte(lambda at: packed[column, at], k, CODE_TYPES[bits])
        zero = zeros[0][column, k // block] if zeros else const(1 << (bits - 1), INT32)
        centred = cast(code, FLOAT32) - cast(zero, FLOAT32)
        return centred * cast(scales[column, k // block], FLOAT32)

    return compute("block_weights", (packed.shape[0], depth), element)


class BlockFormat(NamedTuple):
    """Describes the operands of a product, and the order in which a chunk's terms are taken."""

    bits: int
    block: int
    row_bits: int

    @property
    def chunk(self) -> int:
        return min(self.block, LONGEST_CHUNK)

    @property
    def planes(self) -> int:
        """Counts the codes in a byte."""
        return 8 // self.bits

    @property
    def passes(self) -> int:
        """Counts the bytes that stand for each element of a row. Each holds what is left."""
        return self.row_bits // 8

    def position(self, term: Index) -> Index:
        """Finds a term in its chunk. A shift and a mask of one word give neighbouring terms."""
        word, plane, byte = unravel(term, (self.chunk // (WORD * self.planes), self.planes, WORD))
        return (word * WORD + byte) * self.planes + plane


@operator(Kind.ANCHOR)
def block_matmul(x: Tensor, *weights: Tensor, bits: int, block: int, row_bits: int) -> Tensor:
    """Multiplies rows, rounded to `row_bits`, by the transpose of what `block_weights` decodes."""
    return block_product(x, *weights, form=BlockFormat(bits, block, row_bits))


def block_product(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    form: BlockFormat,
    code_type: DType = UINT8,
    widen: Widen = lambda code: cast(code, INT32),
) -> Tensor:
    """Expresses `block_matmul` with its codes as bytes of `code_type`, which `widen` reads."""
    *outer, depth = x.shape
    rows = compute(ROWS, (product(outer), depth), lambda i: x[(*unravel(i[0], outer), i[1])])
    bias = 128 if (form.bits, code_type) == (8, INT8) else 0
    middle = (1 << (form.bits - 1)) - bias
    rounded = _RoundedRows.of(rows, form, 1 if zeros else middle)
    count, chunks, _, _ = rounded.bytes.shape
    shape = (count, packed.shape[0])

    def code(i: Indices) -> Expr:
        column, chunk, term = i
        k = chunk * form.chunk + form.position(term)
        shift = cast(from_index(k % form.planes * form.bits, INT32), UINT8)
        field = packed[column, k // form.planes] >> shift
        return cast((field & ((1 << form.bits) - 1)) ^ bias, code_type)

    codes = compute(CODES, (shape[1], chunks, form.chunk), code)

    def exact_term(i: Indices, k: Indices) -> Expr:
        chunk, turn, row, column = i
        return widen(codes[column, chunk, k[0]]) * cast(
            rounded.bytes[row, chunk, turn, k[0]], INT32
        )

    dots = reduce(DOTS, (chunks, form.passes, *shape), (form.chunk,), exact_term)

    def scaled_term(i: Indices, k: Indices) -> Expr:
        (row, column), (chunk, turn) = i, k
        at = column, chunk * form.chunk // form.block
        dot, step = cast(dots[(*k, *i)], FLOAT32), rounded.steps[row, chunk, turn]
        offset = rounded.offsets[row, chunk, turn]
        if zeros:
            offset = offset * (cast(zeros[at], FLOAT32) - bias)
        return call("fma", dot, step, offset) * cast(scales[at], FLOAT32)

    sums = reduce(SUMS, shape, (chunks, form.passes), scaled_term)
    return compute("matmul", (*outer, shape[1]), lambda i: sums[ravel(i[:-1], outer), i[-1]])


class _RoundedRows(NamedTuple):
    """Holds rounded rows. The axes are the row, the chunk, the pass, and then the term."""

    bytes: Tensor
    steps: Tensor
    """NaN for a chunk that is not finite."""
    offsets: Tensor
    """What a zero point takes away from each chunk's scaled products."""

    @classmethod
    def of(cls, rows: Tensor, form: BlockFormat, zero: int) -> _RoundedRows:
        count, depth = rows.shape
        shape = (count, math.ceil(high(depth) / form.chunk), form.passes)

        def element(at: Indices, k: Index) -> Expr:
            position = at[1] * form.chunk + k
            return guard(nonnegative(depth - 1 - position), rows[at[0], position], 0)

        def of_pass(turn: Index, first: Expr, following: Callable[[Expr], Expr]) -> Expr:
            chosen = latest = first
            for number in range(1, form.passes):
                latest = following(latest)
                chosen = select(nonnegative(turn - number), latest, chosen)
            return chosen

        # As integers, magnitudes keep their order, and NaN is the largest.
        def magnitude(i: Indices, k: Indices) -> Expr:
            return bitcast(element(i, k[0]), INT32) & 0x7FFFFFFF

        peaks = reduce(PEAKS, shape[:2], (form.chunk,), magnitude, MAX)

        def step(i: Indices) -> Expr:
            peak = bitcast(peaks[i[:2]], FLOAT32)
            first = select(peak < _LEAST_PEAK, _LEAST_PEAK, peak) * (1 / _LARGEST_BYTE)
            own = of_pass(i[2], first, lambda coarser: coarser * (1 / _FINER))
            return select(peak < math.inf, own, math.nan)

        steps = compute(STEPS, shape, step)

        def byte(i: Indices) -> Expr:
            exact = element(i, form.position(i[3])) * (1 / steps[i[0], i[1], 0])
            own = of_pass(i[2], exact, lambda x: (x - call("round", x)) * _FINER)
            return cast(bitcast(own + TO_INTEGER, INT32), INT8)

        codes = compute(BYTES, (*shape, form.chunk), byte)
        totals = reduce(TOTALS, shape, (form.chunk,), lambda i, k: cast(codes[i + k], INT32))
        offsets = compute(OFFSETS, shape, lambda i: cast(totals[i] * -zero, FLOAT32) * steps[i])
        return cls(codes, steps, offsets)
