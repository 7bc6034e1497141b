"""Declares the instructions that the 32 lanes of a warp execute together.

The fragments are those of the PTX manual's sections on `mma` and `ldmatrix`. Every operand is made
of matrices of 8 rows of 16 bytes, and a lane holds one word of each: the word `lane % 4` of the row
`lane // 4`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32, DType
from tensorkiln.ir.expr import Expr, bitcast, cast, select
from tensorkiln.ir.index import Index
from tensorkiln.ir.instructions import DeclaredInstruction
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce

LANES = 32
OLDEST_ARCH = 80
"""The first architecture that has them all."""
ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32
"""Of one product."""

Fragment: TypeAlias = Callable[[Index], list[Indices]]
"""Gives the positions of the elements that a lane holds, in the order of its registers."""

_LEFT = (0, 0), (1, 0), (0, 1), (1, 1)
_RIGHT = (0, 0), (0, 1)
_TWO_RIGHTS = *_RIGHT, (1, 0), (1, 1)
"""Each lists an operand's matrices, by their positions along the rows and along the depth."""
_PTX_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", INT8: "s8", UINT8: "u8"}
_TF32_DROPPED = 13


@dataclass(frozen=True, kw_only=True)
class WarpInstruction(DeclaredInstruction):
    fragments: tuple[Fragment, ...]
    """Those of the result, and then of each operand."""
    spelling: Callable[..., str]
    """Gives CUDA C from the lane's elements of the result and of each operand, as text."""
    reads_rows: bool = False
    """Whether a lane's one element of the operand starts 16 aligned bytes of shared memory."""


def _words(matrices: Sequence[tuple[int, int]], per_word: int, lane: Index) -> list[Indices]:
    return [
        (8 * row + lane // 4, (4 * column + lane % 4) * per_word + part)
        for row, column in matrices
        for part in range(per_word)
    ]


def _registers(elements: Sequence[str], dtype: DType) -> list[str]:
    if dtype is FLOAT32:
        return [f"tk_tf32({each})" for each in elements]
    count = 4 // dtype.size
    return [
        f"tk_word({', '.join(elements[n : n + count])})" for n in range(0, len(elements), count)
    ]


def product_term(a: Expr, b: Expr) -> Expr:
    """Returns the term that a tensor core adds for two elements. It rounds float32 to TF32."""
    if a.dtype is FLOAT32:
        return _tf32(a) * _tf32(b)
    sums = FLOAT32 if a.dtype.is_float else INT32
    return cast(a, sums) * cast(b, sums)


def _tf32(x: Expr) -> Expr:
    rounded = (bitcast(x, UINT32) + (1 << (_TF32_DROPPED - 1))) >> _TF32_DROPPED << _TF32_DROPPED
    return select(x.equal(x), bitcast(rounded, FLOAT32), x)


def _product(left: DType, right: DType) -> WarpInstruction:
    depth, per_word = DEPTH_BYTES // left.size, 4 // left.size
    types = f"{_PTX_TYPES[left]}.{_PTX_TYPES[right]}"
    sums, constraint = ("f32", "f") if left.is_float else ("s32", "r")

    def meaning() -> Tensor:
        a, b = Tensor("left", (ROWS, depth), left), Tensor("right", (COLUMNS, depth), right)
        return reduce(
            "sums", (ROWS, COLUMNS), (depth,), lambda i, k: product_term(a[i[0], *k], b[i[1], *k])
        )

    def spelling(c: Sequence[str], a: Sequence[str], b: Sequence[str]) -> str:
        written = ", ".join(f'"+{constraint}"({each})' for each in c)
        read = ", ".join(f'"r"({each})' for each in _registers(a, left) + _registers(b, right))
        return (
            f'asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.{sums}.{types}.{sums} '
            f'{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};" : {written} : {read});'
        )

    return WarpInstruction(
        f"mma.{types}",
        meaning=meaning,
        fragments=(
            partial(_words, _LEFT[:2], 2),
            partial(_words, _LEFT, per_word),
            partial(_words, _RIGHT, per_word),
        ),
        spelling=spelling,
    )


def _load(dtype: DType, side: str) -> WarpInstruction:
    """Declares the load of the left operand of one product, or the right ones of two."""
    depth, per_word = DEPTH_BYTES // dtype.size, 4 // dtype.size
    matrices, is_transposed = _LEFT if side == "left" else _TWO_RIGHTS, side == "transposed"

    def meaning() -> Tensor:
        stored = Tensor("stored", (ROWS, depth), dtype)
        return compute("loaded", stored.shape, lambda i: stored[i[::-1] if is_transposed else i])

    def start(lane: Index) -> list[Indices]:
        """Says where the row starts that a lane points to. Each eight lanes serve one matrix."""
        first, second = lane // 8 % 2, lane // 16
        row, column = (second, first) if side == "right" else (first, second)
        return [(8 * row + lane % 8, 4 * per_word * column)]

    def spelling(loaded: Sequence[str], row: Sequence[str]) -> str:
        words = (", ".join(loaded[n * per_word : (n + 1) * per_word]) for n in range(4))
        return (
            f'{{ u32 w[4]; asm volatile("ldmatrix.sync.aligned.m8n8.x4{".trans" * is_transposed}'
            '.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) '
            f': "r"(tk_shared_address(&{row[0]})) : "memory"); '
            f"{' '.join(f'tk_parts(w[{n}], {each});' for n, each in enumerate(words))} }}"
        )

    return WarpInstruction(
        f"ldmatrix.{side}.{_PTX_TYPES[dtype]}",
        meaning=meaning,
        fragments=(partial(_words, matrices, per_word), start),
        spelling=spelling,
        reads_rows=True,
    )


PRODUCTS = {
    pair: _product(*pair)
    for pair in (*((x, x) for x in (FLOAT16, BFLOAT16, FLOAT32, INT8)), (UINT8, INT8))
}
"""By the types of their two operands."""
LOADS = {
    (dtype, side): _load(dtype, side)
    for dtype in _PTX_TYPES
    for side in ("left", "right", "transposed")
    if side != "transposed" or dtype.size == 2
}
"""A `transposed` one loads right operands whose columns lie side by side."""
