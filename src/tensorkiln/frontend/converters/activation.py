"""Converts activations. Those that are not here expand from their function bodies."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import BOOL, UINT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_one_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value


@converter("Relu")
def relu(b: OnnxBuilder, x: Value) -> Value:
    return b.apply("max", x, 0)


@converter("Clip")
def clip_6(b: OnnxBuilder, x: Value, *, min: float, max: float) -> Value:
    return clip(b, x, b.constant(min, x.dtype), b.constant(max, x.dtype))


@converter("Clip", since=11)
def clip(b: OnnxBuilder, x: Value, least: Value | None = None, most: Value | None = None) -> Value:
    if least:
        x = b.apply("max", x, b.scalar(least, "min"))
    return b.apply("min", x, b.scalar(most, "max")) if most else x


def _where_negative(b: OnnxBuilder, x: Value, instead: Value) -> Value:
    return b.apply("select", b.apply("lt", x, 0), instead, x)


@converter("LeakyRelu")
def leaky_relu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return _where_negative(b, x, b.scaled(x, alpha))


@converter("PRelu")
def prelu(b: OnnxBuilder, x: Value, slope: Value) -> Value:
    pairs = zip(reversed(x.shape), reversed(slope.shape), strict=False)
    # The standard does not let the slope enlarge the input, but ONNX Runtime does.
    if slope.rank <= x.rank and not any(own == 1 != other for own, other in pairs):
        slope = b.fitted(slope, x.shape, "slope")
    return _where_negative(b, x, b.apply("mul", x, slope))


@converter("ThresholdedRelu")
def thresholded_relu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return b.apply("select", b.apply("lt", alpha, x), x, 0)


@converter("Shrink")
def shrink(b: OnnxBuilder, x: Value, *, bias: float, lambd: float) -> Value:
    """Converts Shrink.

    The function body would round both attributes to the type of an integer input.
    """
    upper = b.apply("select", _is_above(b, x, lambd), _shifted(b, x, -bias), 0)
    return b.apply("select", _is_below(b, x, -lambd), _shifted(b, x, bias), upper)


def _is_below(b: OnnxBuilder, x: Value, bound: float) -> Value:
    if x.dtype.is_float:
        return b.apply("lt", x, bound)
    if x.dtype.lowest < bound <= x.dtype.highest:
        return b.apply("lt", x, math.ceil(bound))
    return b.constant(bound > x.dtype.highest, BOOL)


def _is_above(b: OnnxBuilder, x: Value, bound: float) -> Value:
    if x.dtype.is_float:
        return b.apply("lt", bound, x)
    if x.dtype.lowest <= bound < x.dtype.highest:
        return b.apply("lt", math.floor(bound), x)
    return b.constant(bound < x.dtype.lowest, BOOL)


def _shifted(b: OnnxBuilder, x: Value, amount: float) -> Value:
    """Adds `amount` to `x`. For integers, the exact sum is rounded towards zero, and then wraps."""
    if x.dtype.is_float:
        return b.apply("add", x, amount)
    if not math.isfinite(amount):
        raise ModelError(f"{x.dtype} elements cannot be shifted by {amount}")
    whole = math.floor(amount)
    floored = b.apply("add", x, b.cast(b.constant(whole % (1 << 64), UINT64), x.dtype))
    if whole == amount:
        return floored
    return b.apply("add", floored, b.cast(_is_below(b, x, -amount), x.dtype))


@converter("Elu")
def elu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return _where_negative(b, x, b.scaled(b.apply("expm1", x), alpha))


@converter("Selu")
def selu(b: OnnxBuilder, x: Value, *, alpha: float, gamma: float) -> Value:
    return b.scaled(elu(b, x, alpha=alpha), gamma)


@converter("Celu")
def celu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return _where_negative(b, x, b.scaled(b.apply("expm1", b.apply("div", x, alpha)), alpha))


@converter("HardSigmoid")
def hard_sigmoid(b: OnnxBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return clip_6(b, b.apply("add", b.scaled(x, alpha), beta), min=0, max=1)


@converter("Softplus")
def softplus(b: OnnxBuilder, x: Value) -> Value:
    """Converts Softplus in a form that is stable for any x.

    The textbook `log(exp(x) + 1)` overflows for large x, and loses small results.
    """
    decay = b.apply("exp", b.apply("neg", b.apply("abs", x)))
    return b.apply("add", relu(b, x), b.apply("log1p", decay))


@converter("Gelu")
def gelu(b: OnnxBuilder, x: Value, *, approximate: str) -> Value:
    expect_one_of(approximate, "approximate", "none", "tanh")
    # The usual `1 + erf` and `1 + tanh` cancel to noise for negative x.
    if approximate == "none":
        return b.apply("mul", b.scaled(x, 0.5), b.apply("erfc", b.scaled(x, -math.sqrt(0.5))))
    cubic = b.apply("add", x, b.scaled(b.apply("mul", b.apply("mul", x, x), x), 0.044715))
    return b.apply("mul", x, b.apply("sigmoid", b.scaled(cubic, math.sqrt(8 / math.pi))))


@converter("Dropout")
def dropout_7(b: OnnxBuilder, x: Value, *, ratio: float) -> tuple[Value, Value]:
    return x, b.full(1, x.shape, x.dtype)


@converter("Dropout", since=10)
def dropout_10(b: OnnxBuilder, x: Value, *, ratio: float) -> tuple[Value, Value]:
    return x, b.full(True, x.shape, BOOL)
