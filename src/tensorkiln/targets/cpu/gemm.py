"""Computes matrix products."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Expr, Operand
from tensorkiln.ir.index import product, ravel, unravel
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.elementwise import broadcast_indices, common_shape
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.byte_products import matrix_column
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import can_flatten, has_work
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.contraction import Contraction
from tensorkiln.targets.cpu.product_caching import Sizes


def matmul_as_product(
    a: Tensor, b: Tensor, border: Operand = 0, *, arithmetic: Arithmetic, flatten: bool
) -> Tensor:
    """Expresses a matrix product as the stages `rows`, `columns` and `sums`.

    With `flatten`, every axis of `a` but the last counts as rows. `b` has no batch then.
    """
    shape = (*common_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    a, b = arithmetic.whole_groups(a, a.rank - 1), arithmetic.whole_groups(b, b.rank - 2)
    *outer, depth = a.shape
    if flatten:
        rows = compute("rows", (product(outer), depth), lambda i: a[(*unravel(i[0], outer), i[1])])
    else:
        rows = compute("rows", a.shape, lambda i: a[i])
    columns = compute("columns", b.shape, lambda i: b[i])

    def term(i: Indices, k: Indices) -> Expr:
        left = (*broadcast_indices(rows.shape[:-2], i[:-2]), i[-2], *k)
        right = (*broadcast_indices(b.shape[:-2], (0,) * b.rank + i[:-2]), *k, i[-1])
        return arithmetic.term(rows[left], columns[right])

    if not flatten:
        sums = reduce("sums", shape, (depth,), term)
        return compute("matmul", shape, lambda i: sums[i])
    sums = reduce("sums", (rows.shape[0], shape[-1]), (depth,), term)
    return compute("matmul", shape, lambda i: sums[ravel(i[:-1], shape[:-1]), i[-1]])


def matrix_panels(columns: Tensor, width: int) -> Layout:
    last = columns.rank - 1
    return Layout.permuted([*range(last - 1), last, last - 1]).blocked(last, width)


class Gemm(Contraction):
    name = "gemm"

    def applies(self, problem: Problem) -> bool:
        return (
            problem.has_anchors("matmul") or problem.has_anchors("integer_matmul")
        ) and has_work(problem)

    def flattens(self, problem: Problem) -> bool:
        (_, b, *_), (result,) = problem.anchors[0].operands, problem.anchors[0].results
        return product(b.shape[:-2]) == 1 and can_flatten(result.shape[:-1])

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        arithmetic = Arithmetic.of(problem)
        multiply = partial(matmul_as_product, arithmetic=arithmetic, flatten=self.flattens(problem))
        return {problem.anchors[0].op.name: arithmetic.operator(multiply, matrix_column)}

    def sizes(self, problem: Problem) -> Sizes:
        shape, depth = problem.anchors[0].results[0].shape, problem.anchors[0].operands[0].shape[-1]
        first_row = 0 if self.flattens(problem) else len(shape) - 2
        batch, rows = product(shape[:first_row]), product(shape[first_row:-1])
        return Sizes(
            batch,
            rows,
            shape[-1],
            depth,
            depth,
            depth,
            len(shape) - 1,
            isinstance(depth, int),
            may_have_one_row=not isinstance(rows, int),
        )

    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        *outer, columns = s.nest(name).loops
        first_row = 0 if self.flattens(problem) else len(outer) - 1
        return outer[:first_row], outer[first_row:], columns

    def panel_layout(self, columns: Tensor, width: int) -> Layout:
        return matrix_panels(columns, width)

    def depth_axis(self, rows: Tensor) -> int:
        return rows.rank - 1
