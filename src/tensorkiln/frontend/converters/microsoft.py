"""ONNX Runtime's fused operators, taken apart into the standard ones that they stand for."""

from __future__ import annotations

from functools import partial

from onnx import TensorProto

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_rank
from tensorkiln.frontend.converters.activation import gelu
from tensorkiln.frontend.converters.normalisation import layer_normalization
from tensorkiln.frontend.converters.quantised import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
    requantised,
)
from tensorkiln.frontend.microsoft_schemas import DOMAIN
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import ONNX_CODES
from tensorkiln.graph.ir import Value

_converter = partial(converter, domain=DOMAIN)


def _plus(b: OnnxBuilder, x: Value, addend: Value | None, what: str = "the bias") -> Value:
    return b.apply("add", x, b.fitted(addend, x.shape, what)) if addend else x


@_converter("Gelu")
@_converter("BiasGelu")
def bias_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, _plus(b, x, bias), approximate="none")


@_converter("FastGelu")
def fast_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, _plus(b, x, bias), approximate="tanh")


@_converter("QuickGelu")
def quick_gelu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return b.apply("mul", x, b.apply("sigmoid", b.scaled(x, alpha)))


@_converter("SkipLayerNormalization")
def skip_layer_normalization(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float,
) -> list[Value]:
    x, stash = _plus(b, _plus(b, x, bias), skip, "skip"), TensorProto.FLOAT
    return [*layer_normalization(b, x, scale, shift, axis=-1, epsilon=epsilon, stash_type=stash), x]


def _qlinear_binary(
    op: str,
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
    reals = dequantize_linear(b, x, x_scale, x_zero), dequantize_linear(b, y, y_scale, y_zero)
    return quantize_linear(b, b.apply(op, *reals), scale, zero, output_dtype=ONNX_CODES[x.dtype])


_converter("QLinearAdd")(partial(_qlinear_binary, "add"))
_converter("QLinearMul")(partial(_qlinear_binary, "mul"))


@_converter("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: int,
) -> Value:
    expect_rank(x, "the input", 3, or_more=True)
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize_linear(b, b.mean(dequantize_linear(b, x, x_scale, x_zero), axes), scale, zero)


def _rescaled(b: OnnxBuilder, sums: Value, x_scale: Value, y_scale: Value) -> Value:
    factor = b.fitted(b.apply("mul", x_scale, y_scale), sums.shape, "the scales")
    return b.apply("mul", b.cast(sums, FLOAT32), factor)


@_converter("QGemm")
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
    sums = _plus(b, matmul_integer(b, x, y, b.scalar(x_zero, "a_zero_point"), y_zero), addend, "C")
    x_scale = b.scaled(b.scalar(x_scale, "a_scale"), alpha)
    if scale is None and zero is None:
        return _rescaled(b, sums, x_scale, y_scale)
    if scale is None or zero is None:
        raise ModelError("y_scale and y_zero_point go together")
    scale, zero = b.scalar(scale, "y_scale"), b.scalar(zero, "y_zero_point")
    return requantised(b, sums, x_scale, b.fitted(y_scale, sums.shape, "b_scale"), scale, zero)


@_converter("MatMulIntegerToFloat")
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
    return _plus(b, _rescaled(b, matmul_integer(b, x, y, x_zero, y_zero), x_scale, y_scale), bias)


@_converter("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    x, x_scale, x_zero = dynamic_quantize_linear(b, x)
    return matmul_integer_to_float(b, x, y, x_scale, y_scale, x_zero, y_zero, bias)
