"""Converts running totals and determinants."""

from __future__ import annotations

from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import product


def _cumulated(
    b: OnnxBuilder, op: str, x: Value, axis: int, exclusive: int = 0, reverse: int = 0
) -> Value:
    axis = axis_of(axis, x.rank)
    rows = b.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    totals = b.apply("cumulate", rows, op=op, exclusive=bool(exclusive), reverse=bool(reverse))
    return b.reshape(totals, x.shape)


def fixed_axis(b: OnnxBuilder, axis: Value) -> int:
    return b.fixed_integers(b.scalar(axis, "axis"), "axis")[0]


@converter("CumSum")
def cum_sum(b: OnnxBuilder, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return _cumulated(b, "add", x, fixed_axis(b, axis), exclusive, reverse)


@converter("CumProd")
def cum_prod(b: OnnxBuilder, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return _cumulated(b, "mul", x, fixed_axis(b, axis), exclusive, reverse)


@converter("LogCumSumExp")
def log_cum_sum_exp(b: OnnxBuilder, x: Value, *, axis: int) -> Value:
    return _cumulated(b, "logaddexp", x, axis)


@converter("Det")
def det(b: OnnxBuilder, x: Value) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    return b.apply("determinant", x)
