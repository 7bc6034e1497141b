"""Converts reductions along axes, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tensorkiln.base.dtypes import INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of
from tensorkiln.frontend.registry import AnyConverter, converter
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import product

AlongAxes: TypeAlias = Callable[[OnnxBuilder, Value, Sequence[int]], Value]


def _reduction(
    op_type: str, along_axes: AlongAxes, axes_operand_since: int = 18
) -> list[AnyConverter]:
    """Returns both forms of a Reduce operator, from a function that keeps the axes."""

    @converter(op_type, since=axes_operand_since)
    def with_operand(
        b: OnnxBuilder,
        x: Value,
        axes: Value | Sequence[int] = (),
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        # As in torch, a scalar may be reduced along axis 0 or -1.
        named = {axis_of(axis, x.rank or 1) for axis in b.fixed_integers(axes, "axes")}
        chosen = sorted(named) if x.rank else []
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        result = b.cast(along_axes(b, x, chosen), x.dtype)
        return result if keepdims else b.without_axes(result, chosen)

    @converter(op_type)
    def with_attribute(
        b: OnnxBuilder, x: Value, *, keepdims: int, axes: Sequence[int] = ()
    ) -> Value:
        return with_operand(b, x, axes, keepdims=keepdims)

    return [with_attribute, with_operand]


def sum_of_squares(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.reduce("add", b.apply("mul", x, x), axes)


def l1_norm(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.reduce("add", b.apply("abs", x), axes)


def l2_norm(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.apply("sqrt", sum_of_squares(b, b.as_float(x), axes))


def log_sum(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.apply("log", b.reduce("add", b.as_float(x), axes))


def log_sum_exp(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    x = b.as_float(x)
    peak = b.reduce("max", x, axes)
    # Subtracting an infinite peak would turn an infinite result into NaN.
    shift = b.apply("select", b.apply("lt", b.apply("abs", peak), math.inf), peak, 0)
    return b.apply("add", log_sum(b, b.apply("exp", b.apply("sub", x, shift)), axes), shift)


REDUCTIONS = [
    *_reduction("ReduceSum", lambda b, x, axes: b.reduce("add", x, axes), axes_operand_since=13),
    *_reduction("ReduceProd", lambda b, x, axes: b.reduce("mul", x, axes)),
    *_reduction("ReduceMax", lambda b, x, axes: b.reduce("max", x, axes)),
    *_reduction("ReduceMin", lambda b, x, axes: b.reduce("min", x, axes)),
    *_reduction("ReduceMean", lambda b, x, axes: b.mean(x, axes)),
    *_reduction("ReduceSumSquare", sum_of_squares),
    *_reduction("ReduceL1", l1_norm),
    *_reduction("ReduceL2", l2_norm),
    *_reduction("ReduceLogSum", log_sum),
    *_reduction("ReduceLogSumExp", log_sum_exp),
]


def _arg_extremum(
    op: str, b: OnnxBuilder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    axis = axis_of(axis, x.rank or 1)
    if x.rank == 0:
        return b.constant(0, INT64)
    position = b.apply("arg_extremum", x, axis=axis, op=op, last=bool(select_last_index))
    return position if keepdims else b.without_axes(position, [axis])


arg_max = converter("ArgMax")(partial(_arg_extremum, "max"))
arg_min = converter("ArgMin")(partial(_arg_extremum, "min"))


def _softmax_like(op_type: str, along_axes: AlongAxes) -> list[AnyConverter]:
    """Returns both forms of an operator that, before opset 13, took all axes from `axis` on."""

    @converter(op_type)
    def from_axis(b: OnnxBuilder, x: Value, *, axis: int) -> Value:
        return along_axes(b, x, range(axis_of(axis, x.rank), x.rank))

    @converter(op_type, since=13)
    def on_axis(b: OnnxBuilder, x: Value, *, axis: int) -> Value:
        return along_axes(b, x, [axis_of(axis, x.rank)])

    return [from_axis, on_axis]


def softmax(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.apply("softmax", x, axes=tuple(axes))


def log_softmax(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    shifted = b.apply("sub", x, b.reduce("max", x, axes))
    # The peak's own term of 1 is kept out of the sum, where it would swamp a small remainder.
    is_peak = b.apply("eq", shifted, 0)
    lesser = b.reduce("add", b.apply("select", is_peak, 0, b.apply("exp", shifted)), axes)
    ties = b.apply("sub", b.reduce("add", b.cast(is_peak, x.dtype), axes), 1)
    return b.apply("sub", shifted, b.apply("log1p", b.apply("add", lesser, ties)))


def hardmax(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    if x.size == 0:
        return x
    first, end = axes[0], axes[-1] + 1
    length = product(x.shape[first:end])
    rows = b.reshape(x, (*x.shape[:first], length, *x.shape[end:]))
    best = b.apply("arg_extremum", rows, axis=first, op="max", last=False)
    hot = b.apply("eq", best, b.positions(length, trailing=x.rank - end))
    return b.reshape(b.cast(hot, x.dtype), x.shape)


SOFTMAXES = [
    *_softmax_like("Softmax", softmax),
    *_softmax_like("LogSoftmax", log_softmax),
    *_softmax_like("Hardmax", hardmax),
]
