"""Computes a float32 product from 16-bit integers, as tensor expressions.

The reduction is cut into chunks. Each chunk of each row and of each column is divided by a scale of
its own, and rounded. The scales bound the norms of the rounded chunks, so by the Cauchy-Schwarz
inequality no sum of their products can overflow 32 bits, whatever the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.base.dtypes import FLOAT32, FLOAT64, INT16, INT32
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, bitcast, call, cast, guard, nonnegative, select
from tensorkiln.ir.index import Index, Shape, high
from tensorkiln.ir.tensor import MAX, Indices, Tensor, compute, reduce
from tensorkiln.ops.matmul import matmul

ROW_SQUARES, ROW_SCALES, ROW_CODES = "row_squares", "row_scales", "row_codes"
COLUMN_SCALES, COLUMN_CODES = "column_scales", "column_codes"
CHUNK_SUMS, SCALED_SUMS = "chunk_sums", "scaled_sums"

LONGEST_CHUNK = 384
"""A chunk's error grows with the root of its length, and each chunk costs a pass over its tile."""
LARGEST_CODE = 32767
"""It is also the norm of a row's codes, which spares each run a search for the largest."""
COLUMN_NORM = 65500
"""Rounding adds under 10 to each norm, and (32767 + 10) * (65500 + 10) is below 2**31."""
LEAST_SCALE = 2.0**-120
"""Its reciprocal is finite."""

_VECTOR = 16
TO_INTEGER = 1.5 * 2**23
"""Adding this rounds a float32 to an integer, which its lowest bits then hold."""

Element: TypeAlias = Callable[[Indices], Expr]


class Chunks(NamedTuple):
    """Says how a reduction of `depth` terms is cut. Zeros fill the last chunk."""

    depth: int
    number: int
    length: int

    @classmethod
    def of(cls, depth: Index) -> Chunks:
        """Takes the fewest chunks, or a few more if they are then all whole vectors."""
        depth = high(depth)
        fewest = math.ceil(depth / LONGEST_CHUNK)
        whole = (n for n in range(fewest, fewest * 3 // 2 + 1) if depth % (n * _VECTOR) == 0)
        number = next(whole, fewest)
        return cls(depth, number, 2 * math.ceil(depth / number / 2))

    def term(self, element: Element, at: Indices, k: Index) -> Expr:
        """Reads term `k` of the chunk that is the last index of `at`."""
        position = at[-1] * self.length + k
        return guard(nonnegative(self.depth - 1 - position), element((*at[:-1], position)), 0)


def rounded_rows(x: Tensor) -> Tensor:
    """Rounds `x` along its last axis, which becomes two: the chunk, and its codes.

    A chunk's scale follows its codes, as the upper half of a float32. So one stage writes all of
    it, a row at a time.
    """
    chunks = Chunks.of(x.shape[-1])
    shape = (*x.shape[:-1], chunks.number)
    squares = _squares(ROW_SQUARES, shape, x.__getitem__, chunks)

    def scale(i: Indices) -> Expr:
        exact = _scale(call("sqrt", squares[i]) * (1 / LARGEST_CODE))
        raised = bitcast((bitcast(exact, INT32) + 0xFFFF) & ~0xFFFF, FLOAT32)
        return select(exact < math.inf, raised, math.nan)

    scales = compute(ROW_SCALES, shape, scale)

    def word(i: Indices) -> Expr:
        at, k = i[:-1], i[-1]
        code = _low_bits(call("fma", chunks.term(x.__getitem__, at, k), 1 / scales[at], TO_INTEGER))
        upper_half = cast(call("shr", bitcast(scales[at], INT32), 16), INT16)
        return guard(nonnegative(chunks.length - 1 - k), code, upper_half)

    return compute(ROW_CODES, (*shape, (chunks.length // _VECTOR + 1) * _VECTOR), word)


@operator(Kind.REDUCTION)
def round_rows(x: Tensor) -> Tensor:
    return rounded_rows(x)


def restored_rows(codes: Tensor, depth: Index) -> Tensor:
    """Gives the float32 rows, of this length, that the result of `rounded_rows` stands for."""
    length = Chunks.of(depth).length

    def element(i: Indices) -> Expr:
        chunk = (*i[:-1], i[-1] // length)
        return cast(codes[(*chunk, i[-1] % length)], FLOAT32) * _row_scale(codes, chunk, length)

    return compute("restored", (*codes.shape[:-2], depth), element)


@operator(Kind.ANCHOR)
def rounded_matmul(codes: Tensor, w: Tensor) -> Any:
    """Multiplies the rows that `round_rows` has rounded by a matrix."""
    return matmul.compute(restored_rows(codes, w.shape[0]), w)


def _row_scale(codes: Tensor, chunk: Indices, length: Index) -> Expr:
    return bitcast(call("shl", cast(codes[(*chunk, length)], INT32), 16), FLOAT32)


class RoundedColumns(NamedTuple):
    codes: Tensor
    scales: Tensor


def rounded_columns(shape: Shape, element: Element) -> RoundedColumns:
    """Rounds constants of this shape along its last axis, which becomes two as a row's does."""
    chunks = Chunks.of(shape[-1])
    shape = (*shape[:-1], chunks.number)
    squares = _squares("column_squares", shape, element, chunks)
    peaks = reduce(
        "column_peaks",
        shape,
        (chunks.length,),
        lambda i, k: call("abs", chunks.term(element, i, k[0])),
        MAX,
    )

    def scale(i: Indices) -> Expr:
        by_norm, by_peak = call("sqrt", squares[i]) / COLUMN_NORM, peaks[i] / LARGEST_CODE
        exact = call("max", _scale(by_norm), by_peak)
        return select(exact < math.inf, exact, math.nan)

    scales = compute(COLUMN_SCALES, shape, scale)
    codes = compute(
        COLUMN_CODES,
        (*shape, chunks.length),
        lambda i: _low_bits(chunks.term(element, i[:-1], i[-1]) / scales[i[:-1]] + TO_INTEGER),
    )
    return RoundedColumns(codes, scales)


def rounded_sums(
    shape: Shape,
    taps: Shape,
    rows: Tensor,
    columns: RoundedColumns,
    meeting: Callable[[Indices, Indices], tuple[Sequence[Index], Sequence[Index]]],
) -> Tensor:
    """Sums products over each of a window's `taps`, and over each chunk at that tap.

    `meeting` gives the row and the column that an element of the result multiplies at a tap.
    """
    *_, number, length = columns.codes.shape
    first = len(taps) + 1

    def chunks_at(i: Indices, k: Indices) -> tuple[Indices, Indices]:
        row, column = meeting(i, k[:-1])
        return (*row, k[-1]), (*column, k[-1])

    def exact_term(i: Indices, k: Indices) -> Expr:
        row, column = chunks_at(i[first:], i[:first])
        return cast(rows[(*row, *k)], INT32) * cast(columns.codes[(*column, *k)], INT32)

    exact = reduce(CHUNK_SUMS, (*taps, number, *shape), (length,), exact_term)

    def scaled_term(i: Indices, k: Indices) -> Expr:
        row, column = chunks_at(i, k)
        return (
            cast(exact[(*k, *i)], FLOAT32) * columns.scales[column] * _row_scale(rows, row, length)
        )

    return reduce(SCALED_SUMS, shape, (*taps, number), scaled_term)


def _squares(name: str, shape: Shape, element: Element, chunks: Chunks) -> Tensor:
    """Adds up each chunk's squares in float64, where none can overflow or vanish."""

    def term(i: Indices, k: Indices) -> Expr:
        wide = cast(chunks.term(element, i, k[0]), FLOAT64)
        return wide * wide

    return reduce(name, shape, (chunks.length,), term)


def _scale(wide: Expr) -> Expr:
    return call("max", cast(wide, FLOAT32), LEAST_SCALE)


def _low_bits(x: Expr) -> Expr:
    return cast(bitcast(x, INT32), INT16)
