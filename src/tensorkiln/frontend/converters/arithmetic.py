"""Converts elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import partial, reduce

from tensorkiln.base.dtypes import BOOL
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_one_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.folding import known_elements
from tensorkiln.graph.ir import Value
from tensorkiln.ir.scalar_ops import LIBM_FUNCTIONS

_DIRECT = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Neg": "neg", "Abs": "abs",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Sqrt": "sqrt", "Sigmoid": "sigmoid",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Where": "select",
    "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
    **{name.capitalize(): name for name in LIBM_FUNCTIONS if name != "erf"},
}  # fmt: skip


def _direct(op: str, b: OnnxBuilder, *operands: Value) -> Value:
    return b.apply(op, *operands)


def _chained(op: str, b: OnnxBuilder, *operands: Value) -> Value:
    return reduce(partial(b.apply, op), operands)


DIRECT = [converter(op_type)(partial(_direct, op)) for op_type, op in _DIRECT.items()]
sum_ = converter("Sum")(partial(_chained, "add"))
max_ = converter("Max")(partial(_chained, "max"))
min_ = converter("Min")(partial(_chained, "min"))


@converter("Mean")
def mean(b: OnnxBuilder, *operands: Value) -> Value:
    return b.divided(_chained("add", b, *operands), len(operands))


@converter("Greater")
def greater(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.apply("lt", y, x)


@converter("GreaterOrEqual")
def greater_or_equal(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.apply("le", y, x)


@converter("Reciprocal")
def reciprocal(b: OnnxBuilder, x: Value) -> Value:
    return b.apply("div", 1, x)


@converter("Erf")
def erf(b: OnnxBuilder, x: Value) -> Value:
    return b.cast(b.apply("erf", b.as_float(x)), x.dtype)


@converter("Sign")
def sign(b: OnnxBuilder, x: Value) -> Value:
    if x.dtype.kind == "uint":
        return b.apply("min", x, 1)
    not_positive = b.apply("select", b.apply("lt", x, 0), -1, x)
    return b.apply("select", b.apply("lt", 0, x), 1, not_positive)


@converter("IsNaN")
def is_nan(b: OnnxBuilder, x: Value) -> Value:
    return b.apply("not", b.apply("eq", x, x))


@converter("IsInf")
def is_inf(b: OnnxBuilder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return b.apply("eq", b.apply("abs", x), math.inf)
    if detect_negative or detect_positive:
        return b.apply("eq", x, math.inf if detect_positive else -math.inf)
    return b.full(False, x.shape, BOOL)


@converter("Mod")
def mod(b: OnnxBuilder, x: Value, y: Value, *, fmod: int) -> Value:
    expect_one_of(fmod, "fmod", 0, 1)
    truncated = b.apply("rem", x, y)
    if fmod or (_never_negative(b, x) and _never_negative(b, y)):
        return truncated
    negative = b.apply("lt", y, 0)
    opposed = b.apply("select", negative, b.apply("lt", 0, truncated), b.apply("lt", truncated, 0))
    floored = b.apply("select", opposed, b.apply("add", truncated, y), truncated)
    if not x.dtype.is_float:
        return floored
    zero = b.apply("select", negative, -0.0, b.constant(0.0, x.dtype))
    return b.apply("select", b.apply("eq", truncated, 0), zero, floored)


def _never_negative(b: OnnxBuilder, x: Value) -> bool:
    elements = known_elements(x) if x.size == 1 or x.data is None else None
    return x.dtype.kind == "uint" or (elements is not None and all(map(b.is_nonnegative, elements)))


@converter("BitShift")
def bit_shift(b: OnnxBuilder, x: Value, y: Value, *, direction: str) -> Value:
    expect_one_of(direction, "direction", "LEFT", "RIGHT")
    return b.apply("shl" if direction == "LEFT" else "shr", x, y)
