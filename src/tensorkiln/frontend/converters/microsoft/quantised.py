"""Converts ONNX Runtime's quantised operators.

Most dequantise, apply a standard operator and quantise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axes_of, axis_of, expect_rank
from tensorkiln.frontend.converters import window
from tensorkiln.frontend.converters.activation import leaky_relu
from tensorkiln.frontend.converters.microsoft.common import (
    as_channels_first,
    as_channels_last,
    microsoft,
    plus,
)
from tensorkiln.frontend.converters.quantised import (
    dequantize_linear,
    dynamic_product,
    integer_product_as_float,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
    requantised,
    rescaled,
)
from tensorkiln.frontend.converters.recurrent import lstm
from tensorkiln.frontend.converters.reshaping import concat
from tensorkiln.frontend.registry import AnyConverter
from tensorkiln.frontend.tensors import ONNX_CODES
from tensorkiln.graph.ir import Value

AS_STANDARD = [
    microsoft("QuantizeLinear")(quantize_linear),
    microsoft("DequantizeLinear")(dequantize_linear),
]


def _codes_like(b: OnnxBuilder, codes: Value, x: Value, scale: Value, zero: Value | None) -> Value:
    return quantize_linear(b, x, scale, zero, output_dtype=ONNX_CODES[codes.dtype])


def _qlinear_unary(
    function: Callable[..., Value],
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    **attributes: Any,
) -> Value:
    real = function(b, dequantize_linear(b, x, x_scale, x_zero), **attributes)
    return _codes_like(b, x, real, scale, zero)


def _qlinear_pool(
    pool: Callable[..., Value],
    b: OnnxBuilder,
    x: Value,
    *parameters: Any,
    channels_last: int,
    **attributes: Any,
) -> Value:
    x = as_channels_first(b, x, channels_last)
    return as_channels_last(b, _qlinear_unary(pool, b, x, *parameters, **attributes), channels_last)


def _mean(b: OnnxBuilder, x: Value, *, axes: Sequence[int], keepdims: int) -> Value:
    reduced = axes_of(axes, x.rank) or range(x.rank)
    mean = b.mean(x, reduced)
    return mean if keepdims else b.without_axes(mean, reduced)


def _average_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int,
    count_include_pad: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """Averages each window, counting all that it has outside the input as padding.

    AveragePool does not.
    """
    _, sliding = window.pool_windows(b, x, kernel_shape, auto_pad, pads, strides, (), ceil_mode)
    return window.averaged(b, x, sliding, sliding if count_include_pad else None)


def _around(
    op_type: str, form: Callable[..., Value], function: Callable[..., Value]
) -> AnyConverter:
    return microsoft(op_type, passes_on=[function])(partial(form, function))


UNARY = [
    _around("QLinearSigmoid", _qlinear_unary, lambda b, x: b.apply("sigmoid", x)),
    _around("QLinearLeakyRelu", _qlinear_unary, leaky_relu),
    _around("QLinearReduceMean", _qlinear_unary, _mean),
    _around("QLinearGlobalAveragePool", _qlinear_pool, window.global_average_pool),
    _around("QLinearAveragePool", _qlinear_pool, _average_pool),
]


@microsoft("QLinearSoftmax")
def qlinear_softmax(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int,
    opset: int,
) -> Value:
    """Converts QLinearSoftmax. As in ONNX Runtime, a weight of 1 is a whole number of steps."""
    axis = axis_of(axis, x.rank)
    axes = tuple(range(axis, x.rank)) if opset < 13 else (axis,)
    weights = b.apply("softmax", dequantize_linear(b, x, x_scale, x_zero), axes=axes)
    steps = b.apply("floor", b.apply("div", 1, b.scalar(scale, "Y_scale")))
    return _codes_like(b, x, b.apply("mul", weights, steps), b.constant(1, FLOAT32), zero)


@dataclass(frozen=True)
class _Coding:
    """Holds a tensor's one scale and zero point, both as float32."""

    scale: Value
    zero: Value


_Operand: TypeAlias = tuple[Value, _Coding]


def _qlinear_binary(
    combine: Callable[[OnnxBuilder, _Operand, _Operand, _Coding], Value],
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    """Converts a quantised operator of two operands.

    `combine` gives the unrounded code, by the same steps as ONNX Runtime. Scales are often in
    simple ratios. Half the results can then be ties, which those steps break.
    """

    def coding(name: str, scale: Value, zero: Value | None) -> _Coding:
        offset = b.scalar(zero, f"{name}_zero_point") if zero else b.constant(0, FLOAT32)
        return _Coding(b.scalar(scale, f"{name}_scale"), b.cast(offset, FLOAT32))

    left = b.cast(x, FLOAT32), coding("A", x_scale, x_zero)
    right = b.cast(y, FLOAT32), coding("B", y_scale, y_zero)
    if x.shape[-1:] in ((), (1,)) and y.size != 1:  # What is the same along a row comes second.
        left, right = right, left
    code = combine(b, left, right, coding("C", scale, zero))
    return _codes_like(b, x, code, b.constant(1, FLOAT32), None)


def _sum(b: OnnxBuilder, left: _Operand, right: _Operand, result: _Coding) -> Value:
    (x, first), (y, second) = left, right
    x_ratio, y_ratio = (b.apply("div", each.scale, result.scale) for each in (first, second))
    zeros = b.apply("fma", first.zero, x_ratio, b.apply("mul", second.zero, y_ratio))
    rest = b.apply("fma", y, y_ratio, b.apply("sub", result.zero, zeros))
    return b.apply("fma", x, x_ratio, rest)


def _product(b: OnnxBuilder, left: _Operand, right: _Operand, result: _Coding) -> Value:
    exact = b.apply("mul", *(b.apply("sub", x, own.zero) for x, own in (left, right)))
    ratio = b.apply("div", b.apply("mul", left[1].scale, right[1].scale), result.scale)
    return b.apply("add", b.apply("mul", exact, ratio), result.zero)


BINARY = [
    microsoft("QLinearAdd")(partial(_qlinear_binary, _sum)),
    microsoft("QLinearMul")(partial(_qlinear_binary, _product)),
]


def _recoded(b: OnnxBuilder, triples: Sequence[Value], scale: Value, zero: Value) -> list[Value]:
    """Gives one scale and zero point to tensors that are each followed by their own."""
    groups = [triples[start : start + 3] for start in range(0, len(triples), 3)]
    if any([x.dtype for x in group] != [zero.dtype, FLOAT32, zero.dtype] for group in groups):
        raise ModelError(f"each input must be {zero.dtype}, then its scale and its zero point")
    return [quantize_linear(b, dequantize_linear(b, *group), scale, zero) for group in groups]


@microsoft("QLinearConcat")
def qlinear_concat(b: OnnxBuilder, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    return concat(b, *_recoded(b, triples, scale, zero), axis=axis)


@microsoft("QLinearWhere")
def qlinear_where(b: OnnxBuilder, condition: Value, *operands: Value) -> Value:
    *triples, scale, zero = operands
    return b.apply("select", condition, *_recoded(b, triples, scale, zero))


@microsoft("QLinearConv", passes_on=[qlinear_conv])
def qlinear_conv_in_either_order(
    b: OnnxBuilder, x: Value, *operands: Value, channels_last: int, **attributes: Any
) -> Value:
    x = as_channels_first(b, x, channels_last)
    return as_channels_last(b, qlinear_conv(b, x, *operands, **attributes), channels_last)


@microsoft("NhwcMaxPool", passes_on=[window.max_pool])
def nhwc_max_pool(b: OnnxBuilder, x: Value, **attributes: Any) -> Value:
    return as_channels_last(b, window.max_pool(b, as_channels_first(b, x), **attributes)[0])


@microsoft("QGemm")
def qgemm(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    addend: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Value:
    expect_rank(x, "A", 2)
    expect_rank(y, "B", 2)
    x, y = (b.transpose(m, (1, 0)) if flag else m for m, flag in ((x, transA), (y, transB)))
    sums = plus(b, matmul_integer(b, x, y, b.scalar(x_zero, "a_zero_point"), y_zero), addend, "C")
    x_scale = b.scaled(b.scalar(x_scale, "a_scale"), alpha)
    if scale is None and zero is None:
        return rescaled(b, sums, x_scale, y_scale)
    if scale is None or zero is None:
        raise ModelError("y_scale and y_zero_point go together")
    scale, zero = b.scalar(scale, "y_scale"), b.scalar(zero, "y_zero_point")
    return requantised(b, sums, x_scale, b.fitted(y_scale, sums.shape, "b_scale"), scale, zero)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return plus(b, integer_product_as_float(b, x, y, x_scale, y_scale, x_zero, y_zero), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return plus(b, dynamic_product(b, x, y, y_scale, y_zero), bias)


@microsoft("DynamicQuantizeLSTM", passes_on=[lstm])
def dynamic_quantize_lstm(
    b: OnnxBuilder, x: Value, w: Value, r: Value, *operands: Any, **attributes: Any
) -> list[Value]:
    """Converts DynamicQuantizeLSTM.

    Its weights are transposed, and four inputs after LSTM's own say what their codes mean.
    """
    expect_rank(w, "W", 3)
    expect_rank(r, "R", 3)
    w, r = (b.transpose(m, (0, 2, 1)) for m in (w, r))
    quantisation = operands[5:7], operands[7:]
    return lstm(b, x, w, r, *operands[:5], quantisation=quantisation, **attributes)
