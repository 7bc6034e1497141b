"""Decides how a product's terms are multiplied: as they are, or by a dot-product instruction.

Integer products are exact. Bytes go to the instruction unchanged only where the right operand is
constant and symmetric, so that the zero points leave one precomputed sum for each column.
Otherwise both operands have their zero points taken off, as 16-bit integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tensorkiln.base.dtypes import INT8, INT16, INT32, UINT8, DType
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Const, Expr, Operand, cast
from tensorkiln.ir.index import Index, product, replaced, round_up
from tensorkiln.ir.tensor import Indices, Stage, Tensor, compute, reduce
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.ops.movement import padded
from tensorkiln.ops.reduction import along
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.cpu.instructions import DOT_PRODUCTS
from tensorkiln.targets.cpu.machine import Machine

COLUMN_SUMS = "column_sums"

ColumnOf: TypeAlias = Callable[[Tensor, Indices], tuple[Index | None, ...]]
"""Indexes the right operand for an element of the result, with None on the reduced axes."""

Multiply: TypeAlias = Callable[..., Tensor]
"""From two operands, the value of the left one's border, and attributes, to their product."""


@dataclass(frozen=True)
class Arithmetic:
    operand_type: DType
    sum_type: DType
    dot: DotProduct | None = None
    is_quantised: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Arithmetic:
        (anchor,) = problem.anchors
        if len(anchor.operands) == 2:
            return cls(anchor.results[0].dtype, anchor.results[0].dtype)
        left, right, left_zero, right_zero = anchor.operands
        takes_bytes = (
            right in problem.workload.reference.constants
            and _constant(right_zero) == {INT8: 0, UINT8: 128}.get(right.dtype, ())
            and product(left_zero.shape) == 1
            and left.dtype in (INT8, UINT8)
        )
        # A group's channels must fill whole words, as there is no room to pad between groups.
        depth = right.shape[1] if anchor.attributes.get("groups", 1) != 1 else 0
        for dot in DOT_PRODUCTS:
            operand_type = dot.operand_types[0]
            is_usable = (takes_bytes or operand_type is INT16) and depth % dot.group == 0
            if is_usable and dot.runs_on(problem.target.cpu):
                return cls(operand_type, INT32, dot, is_quantised=True)
        return cls(INT16, INT32, is_quantised=True)

    @property
    def group(self) -> int:
        """Counts the terms of each sum that one instruction adds."""
        return self.dot.group if self.dot else 1

    @property
    def adds_apart(self) -> bool:
        """Says whether products are added by a second, integer instruction.

        LLVM reassociates those when they are unrolled, and then runs out of registers.
        """
        return not self.sum_type.is_float and (self.dot is None or not self.dot.accumulates)

    @property
    def waiting_products(self) -> int:
        """Counts the steps whose products may wait in registers to be added separately."""
        return 0 if not self.adds_apart else 1 if self.is_quantised else 2

    def machine(self, target: Target) -> Machine:
        """Returns the target's machine, less the registers in which products wait."""
        whole = Machine.of(target)
        return replace(whole, registers=whole.registers - self.waiting_products)

    def unroll(self, wanted: int) -> int:
        return math.gcd(wanted, self.waiting_products)

    def whole_groups(self, x: Tensor, axis: int) -> Tensor:
        """Pads `x` with zeros at the end of its reduction axis, up to a multiple of `group`."""
        spare = round_up(x.shape[axis], self.group) - x.shape[axis]
        return padded(x, (0,) * x.rank, replaced((0,) * x.rank, axis, spare), 0)

    def term(self, left: Expr, right: Expr) -> Expr:
        return cast(left, self.sum_type) * cast(right, self.sum_type)

    def operator(self, multiply: Multiply, column_of: ColumnOf) -> Compute:
        """Returns the expression for the workload's anchor operator."""

        def plain(a: Tensor, b: Tensor, **attributes: Any) -> Tensor:
            return multiply(a, b, 0, **attributes)

        def centred(
            a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, **attributes: Any
        ) -> Tensor:
            return multiply(_centred(a, a_zero), _centred(b, b_zero), 0, **attributes)

        def offset(
            a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, **attributes: Any
        ) -> Tensor:
            left = compute("left", a.shape, lambda i: _recoded(a[i], self.operand_type))
            right = compute("right", b.shape, lambda i: _recoded(b[i], INT8))
            zero = _recoded(a_zero[(0,) * a_zero.rank], self.operand_type)
            raw = multiply(left, right, zero, **attributes)
            totals = _column_sums(right, column_of(right, (0,) * raw.rank))

            def element(i: Indices) -> Expr:
                at = [0 if index is None else index for index in column_of(right, i)]
                return raw[i] - cast(zero, INT32) * totals[at]

            return compute("integer", raw.shape, element)

        return plain if not self.is_quantised else centred if self.operand_type is INT16 else offset


def _constant(x: Tensor) -> Operand | None:
    value = x.stage.values[0] if isinstance(x.stage, Stage) else None
    return value.value if isinstance(value, Const) else None


def _centred(q: Tensor, zero: Tensor) -> Tensor:
    def element(i: Indices) -> Expr:
        return cast(q[i], INT16) - cast(zero[broadcast_indices(zero.shape, i)], INT16)

    return compute("centred", q.shape, element)


def _recoded(code: Expr, dtype: DType) -> Expr:
    """Converts a byte to the signedness of `dtype`, 128 away. Its zero point moves with it."""
    return code if code.dtype is dtype else cast(code, dtype) ^ 128


def _column_sums(right: Tensor, column: tuple[Index | None, ...]) -> Tensor:
    axes = [axis for axis, index in enumerate(column) if index is None]

    def term(i: Indices, k: Indices) -> Expr:
        return cast(right[along(i, axes, k)], INT32)

    shape = along(right.shape, axes, [1] * len(axes))
    return reduce(COLUMN_SUMS, shape, [right.shape[axis] for axis in axes], term)
