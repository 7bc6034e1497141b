"""Converts quantising, dequantising, and the layers that work on quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.base.dtypes import BOOL, FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, UINT8, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.blocks import dequantised_matrix
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_at_least, expect_rank
from tensorkiln.frontend.converters.casting import narrowed
from tensorkiln.frontend.converters.matmul import as_matrices, matmul, without_added_axes
from tensorkiln.frontend.converters.window import convolution_of, with_channel_bias
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import element_type, float_type
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import ceil_div, replaced


def _or_zero(b: OnnxBuilder, zero: Value | None, dtype: DType) -> Value:
    return b.constant(0, dtype) if zero is None else zero


def _per_axis(b: OnnxBuilder, parameter: Value, what: str, x: Value, axis: int) -> Value:
    """Shapes one number, or one for each position along `axis`, to broadcast against `x`."""
    if parameter.size == 1 and parameter.rank <= 1:
        return b.reshape(parameter, ())
    expect_rank(parameter, what, 1)
    # An open length may turn out to be 1, and then the axis does not have to exist.
    if not isinstance(parameter.size, int) and not -x.rank <= axis < x.rank:
        misfit = f"axis {axis} is out of range for rank {x.rank}, and {what} has "
        b.require(equal(parameter.size, 1, misfit, parameter.size, " elements"))
        return b.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    return b.fitted(
        b.reshape(parameter, (parameter.size, *[1] * (x.rank - 1 - axis))), x.shape, what
    )


def _per_block(
    b: OnnxBuilder, parameter: Value, what: str, x: Value, axis: int, block: int
) -> Value:
    """Repeats each number along its block. That is only addressing."""
    expect_at_least(1, "block_size", block)
    expect_rank(parameter, what, x.rank)
    axis = axis_of(axis, x.rank)
    extent = x.shape[axis]
    shape = replaced(x.shape, axis, ceil_div(extent, block))
    for have, want in zip(parameter.shape, shape, strict=True):
        b.require(equal(have, want, f"{what} has a dimension of ", have, " in place of ", want))
    if isinstance(extent, int):
        block = min(block, max(extent, 1))
    before, after = shape[: axis + 1], shape[axis + 1 :]
    repeated = b.broadcast(b.reshape(parameter, (*before, 1, *after)), (*before, block, *after))
    joined = b.reshape(repeated, replaced(shape, axis, shape[axis] * block))
    return b.slice(joined, {axis: (0, 1, extent)})


def _parameters(
    b: OnnxBuilder, x: Value, scale: Value, zero: Value, axis: int | None, block: int
) -> list[Value]:
    """Returns the scale and zero point, ready to broadcast. There is no `axis` before opset 13."""

    def spread(parameter: Value, what: str) -> Value:
        if axis is None or parameter.rank == 0 or (parameter.size == 1 and not block):
            return b.scalar(parameter, what)
        if block:
            return _per_block(b, parameter, what, x, axis, block)
        return _per_axis(b, parameter, what, x, axis)

    return [spread(scale, "the scale"), spread(zero, "the zero point")]


def quantised(b: OnnxBuilder, x: Value, scale: Value, zero: Value, saturate: bool = True) -> Value:
    if not zero.dtype.is_float:
        return b.apply("quantise", x, scale, zero)
    code = b.cast(b.apply("div", x, scale), FLOAT32)
    return narrowed(b, b.apply("add", code, b.cast(zero, FLOAT32)), zero.dtype, saturate)


def dequantised(b: OnnxBuilder, q: Value, scale: Value, zero: Value) -> Value:
    """Returns the values that the codes stand for, always as float32."""
    return b.apply("dequantise", q, b.cast(scale, FLOAT32), zero)


@converter("QuantizeLinear")
def quantize_linear(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    if zero and zero.dtype is not dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    if dtype in (BOOL, FLOAT8_E8M0) or dtype.bits > (8 if dtype.is_float else 16):
        raise ModelError(f"{dtype} is not a quantised type")
    division = _division_type(scale.dtype, precision)
    x, scale = b.cast(x, division), b.cast(scale, division)
    scale, zero = _parameters(b, x, scale, _or_zero(b, zero, dtype), axis, block_size)
    return quantised(b, x, scale, zero, bool(saturate))


def _division_type(scale: DType, precision: int) -> DType:
    if precision:
        return float_type(precision, "precision")
    return {INT32: FLOAT64, FLOAT8_E8M0: FLOAT32}.get(scale, scale)


@converter("DequantizeLinear")
def dequantize_linear(
    b: OnnxBuilder,
    q: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if not dtype.is_float or dtype.bits not in (16, 32):
        raise ModelError(f"the result cannot be {dtype}: set output_dtype to a wider float type")
    if axis is not None and (matrix := dequantised_matrix(b, q, scale, zero, axis, block_size)):
        return b.cast(matrix, dtype)
    scale, zero = _parameters(b, q, scale, _or_zero(b, zero, q.dtype), axis, block_size)
    return b.cast(dequantised(b, q, scale, zero), dtype)


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: OnnxBuilder, x: Value) -> tuple[Value, Value, Value]:
    scale, zero = b.apply_all("quantisation_parameters", x)
    return quantised(b, x, scale, zero), scale, zero


def _per_line(b: OnnxBuilder, parameter: Value, what: str, matrix: Value, summed: int) -> Value:
    """Shapes one number for all of `matrix`, or one for each line along `summed`, to broadcast."""
    if parameter.size == 1:
        return b.reshape(parameter, ())
    if parameter.rank == 1 and summed == -1:
        parameter = b.reshape(parameter, (*parameter.shape, 1))
    return b.fitted(parameter, replaced(matrix.shape, matrix.rank + summed, 1), what)


@converter("MatMulInteger")
def matmul_integer(
    b: OnnxBuilder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    left, right = as_matrices(b, x, y)
    x_zero = _per_line(b, _or_zero(b, x_zero, x.dtype), "A's zero point", left, -1)
    y_zero = _per_line(b, _or_zero(b, y_zero, y.dtype), "B's zero point", right, -2)
    return without_added_axes(b, b.apply("integer_matmul", left, right, x_zero, y_zero), x, y)


def rescaled(b: OnnxBuilder, sums: Value, x_scale: Value, w_scale: Value) -> Value:
    """Gives sums of products of codes their real values."""
    factor = b.fitted(b.apply("mul", x_scale, w_scale), sums.shape, "the scales")
    return b.apply("mul", b.cast(sums, factor.dtype), factor)


def integer_product_as_float(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None,
    w_zero: Value | None,
) -> Value:
    return rescaled(b, matmul_integer(b, x, w, x_zero, w_zero), x_scale, w_scale)


def dynamic_product(
    b: OnnxBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None
) -> Value:
    """Multiplies floats by quantised weights, having quantised them over their own range."""
    codes, x_scale, x_zero = dynamic_quantize_linear(b, x)
    return integer_product_as_float(b, codes, w, x_scale, w_scale, x_zero, w_zero)


def requantised(
    b: OnnxBuilder, sums: Value, x_scale: Value, w_scale: Value, scale: Value, zero: Value
) -> Value:
    """Turns sums of products of codes into the result's codes.

    The three scales fold to a factor.
    """
    x_scale, w_scale, scale = (b.cast(each, FLOAT32) for each in (x_scale, w_scale, scale))
    factor = b.apply("div", b.apply("mul", x_scale, w_scale), scale)
    return quantised(b, b.apply("mul", b.cast(sums, FLOAT32), factor), b.constant(1, FLOAT32), zero)


@converter("QLinearMatMul")
def qlinear_matmul(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    left, right = as_matrices(b, x, y)
    x_scale, x_zero = (_per_line(b, p, "a parameter of A", left, -1) for p in (x_scale, x_zero))
    y_scale, y_zero = (_per_line(b, p, "a parameter of B", right, -2) for p in (y_scale, y_zero))
    if x.dtype.is_float or y.dtype.is_float:
        one = b.constant(1, FLOAT32)
        sums = matmul(b, dequantised(b, left, one, x_zero), dequantised(b, right, one, y_zero))
    else:
        sums = b.apply("integer_matmul", left, right, x_zero, y_zero)
    scale, zero = b.scalar(scale, "y_scale"), b.scalar(zero, "y_zero_point")
    return without_added_axes(b, requantised(b, sums, x_scale, y_scale, scale, zero), x, y)


@converter("ConvInteger")
def conv_integer(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Value:
    w, placement = convolution_of(b, x, w, auto_pad, kernel_shape, pads, strides, dilations)
    x_zero = b.scalar(_or_zero(b, x_zero, x.dtype), "x_zero_point")
    w_zero = _per_axis(b, _or_zero(b, w_zero, w.dtype), "w_zero_point", w, 0)
    return b.apply("integer_conv", x, w, x_zero, w_zero, groups=group, **placement)


@converter("QLinearConv", passes_on=[conv_integer])
def qlinear_conv(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    sums = conv_integer(b, x, w, x_zero, w_zero, **attributes)
    scales = b.scalar(x_scale, "x_scale"), _per_axis(b, w_scale, "w_scale", sums, 1)
    scale, zero = b.scalar(scale, "y_scale"), b.scalar(zero, "y_zero_point")
    return requantised(b, with_channel_bias(b, sums, bias), *scales, scale, zero)
