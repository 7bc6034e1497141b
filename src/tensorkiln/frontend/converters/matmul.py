"""Converts matrix products."""

from __future__ import annotations

from tensorkiln.base.dtypes import INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value


def as_matrices(b: OnnxBuilder, x: Value, y: Value) -> tuple[Value, ...]:
    expect_rank(x, "A", 1, or_more=True)
    expect_rank(y, "B", 1, or_more=True)
    left = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    right = b.reshape(y, (*y.shape, 1)) if y.rank == 1 else y
    return b.broadcast_together([left, right], spared=2)


def without_added_axes(b: OnnxBuilder, product: Value, x: Value, y: Value) -> Value:
    added = [product.rank - 2] * (x.rank == 1) + [product.rank - 1] * (y.rank == 1)
    return b.without_axes(product, added)


@converter("MatMul")
def matmul(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return without_added_axes(b, b.apply("matmul", *as_matrices(b, x, y)), x, y)


@converter("Gemm")
def gemm_7(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    expect_rank(x, "A", 2)
    return gemm(b, x, y, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)


@converter("Gemm", since=29)
def gemm(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    """Converts Gemm from opset 29, where A may have any rank from 1 up."""
    expect_rank(y, "B", 2)
    axes = list(range(x.rank))
    left = b.transpose(x, axes[:-2] + axes[-2:][::-1]) if transA else x
    terms = [(matmul(b, left, b.transpose(y, (1, 0)) if transB else y), alpha)]
    if addend and beta != 0:
        terms.append((b.fitted(addend, terms[0][0].shape, "C"), beta))
    whole = all(factor.is_integer() and abs(factor) <= INT64.highest for _, factor in terms)
    first, *rest = (_times(b, term if whole else b.as_float(term), f) for term, f in terms)
    return b.cast(b.apply("add", first, *rest) if rest else first, x.dtype)


def _times(b: OnnxBuilder, x: Value, factor: float) -> Value:
    if x.dtype.is_float or factor == 1:
        return b.scaled(x, factor)
    return b.apply("mul", x, b.cast(b.constant(int(factor), INT64), x.dtype))
