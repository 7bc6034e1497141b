"""Multiplies quantised operands as the bytes that they are, with the zero points taken off after.

That needs a constant, symmetric right operand. The left one's zero point then leaves one
precomputed sum for each column.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import INT8, INT32, UINT8, DType
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Const, Expr, Operand, cast
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.tensor import Indices, Stage, Tensor, compute, reduce
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.ops.reduction import along
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.problem import Problem

_COLUMN_SUMS = "column_sums"

ColumnOf: TypeAlias = Callable[[Tensor, Indices], tuple[Index | None, ...]]
"""Indexes the right operand for an element of the result, with None on the reduced axes."""

Multiply: TypeAlias = Callable[..., Tensor]
"""From two operands, the value of the left one's border, and attributes, to their product."""


def matrix_column(b: Tensor, i: Indices) -> tuple[Index | None, ...]:
    return (*broadcast_indices(b.shape[:-2], i[:-2]), None, i[-1])


def filter_column(w: Tensor, i: Indices) -> tuple[Index | None, ...]:
    return (i[1], *[None] * (w.rank - 1))


def takes_bytes(problem: Problem) -> bool:
    """Says whether the operands of its one quantised anchor can be multiplied as they are."""
    left, right, left_zero, right_zero = problem.anchors[0].operands
    return (
        right in problem.workload.reference.constants
        and _constant(right_zero) == {INT8: 0, UINT8: 128}.get(right.dtype, ())
        and product(left_zero.shape) == 1
        and left.dtype in (INT8, UINT8)
    )


def product_of_bytes(multiply: Multiply, column_of: ColumnOf, left_type: DType) -> Compute:
    """Returns the expression of a quantised operator, as a product of `left_type` and int8."""

    def offset(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, **attributes: Any) -> Tensor:
        left = compute("left", a.shape, lambda i: _recoded(a[i], left_type))
        right = compute("right", b.shape, lambda i: _recoded(b[i], INT8))
        zero = _recoded(a_zero[(0,) * a_zero.rank], left_type)
        raw = multiply(left, right, zero, **attributes)
        totals = _column_sums(right, column_of(right, (0,) * raw.rank))

        def element(i: Indices) -> Expr:
            at = [0 if index is None else index for index in column_of(right, i)]
            return raw[i] - cast(zero, INT32) * totals[at]

        return compute("integer", raw.shape, element)

    return offset


def precompute_column_sums(s: Schedule) -> None:
    if _COLUMN_SUMS in s.nests:
        step.precompute(s, _COLUMN_SUMS, str(s.layout(s.tensor(_COLUMN_SUMS))))


def _constant(x: Tensor) -> Operand | None:
    value = x.stage.values[0] if isinstance(x.stage, Stage) else None
    return value.value if isinstance(value, Const) else None


def _recoded(code: Expr, dtype: DType) -> Expr:
    """Converts a byte to the signedness of `dtype`, 128 away. Its zero point moves with it."""
    return code if code.dtype is dtype else cast(code, dtype) ^ 128


def _column_sums(right: Tensor, column: tuple[Index | None, ...]) -> Tensor:
    axes = [axis for axis, index in enumerate(column) if index is None]

    def term(i: Indices, k: Indices) -> Expr:
        return cast(right[along(i, axes, k)], INT32)

    shape = along(right.shape, axes, [1] * len(axes))
    return reduce(_COLUMN_SUMS, shape, [right.shape[axis] for axis in axes], term)
