"""Activations. Those that are not here expand from their function bodies."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import BOOL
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
    return _where_negative(b, x, b.apply("mul", x, b.fitted(slope, x.shape, "slope")))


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
    """The textbook `log(exp(x) + 1)` overflows for large x, and loses small results."""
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
