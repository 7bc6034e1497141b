"""Decides how a product's terms are multiplied: as they are, or by a dot-product instruction.

Integer products are exact. Bytes go to the instruction unchanged where `takes_bytes` allows.
Otherwise both operands have their zero points taken off, as 16-bit integers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.base.dtypes import INT16, INT32, DType
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Expr, cast
from tensorkiln.ir.index import replaced, round_up
from tensorkiln.ir.tensor import Indices, Tensor, compute
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.ops.movement import padded
from tensorkiln.targets.common.byte_products import (
    ColumnOf,
    Multiply,
    product_of_bytes,
    takes_bytes,
)
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.cpu.instructions import DOT_PRODUCTS
from tensorkiln.targets.cpu.machine import Machine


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
        right, is_plain = anchor.operands[1], takes_bytes(problem)
        # A group's channels must fill whole words, as there is no room to pad between groups.
        depth = right.shape[1] if anchor.attributes.get("groups", 1) != 1 else 0
        for dot in DOT_PRODUCTS:
            operand_type = dot.operand_types[0]
            is_usable = (is_plain or operand_type is INT16) and depth % dot.group == 0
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

        if not self.is_quantised:
            return plain
        is_wide = self.operand_type is INT16
        return centred if is_wide else product_of_bytes(multiply, column_of, self.operand_type)


def _centred(q: Tensor, zero: Tensor) -> Tensor:
    def element(i: Indices) -> Expr:
        return cast(q[i], INT16) - cast(zero[broadcast_indices(zero.shape, i)], INT16)

    return compute("centred", q.shape, element)
