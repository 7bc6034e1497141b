"""Converts Pow, for every pairing of element types."""

from __future__ import annotations

from tensorkiln.base.dtypes import BOOL, FLOAT64, INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.pattern import scalar_of

_MOST_MULTIPLIED = 4
"""Up to this exponent, multiplying floats is faster than `pow` and within two ulps of it."""


@converter("Pow")
def power(b: OnnxBuilder, x: Value, y: Value) -> Value:
    exponent = scalar_of(y)
    most = _MOST_MULTIPLIED if x.dtype.is_float else INT64.highest
    if exponent is not None and 1 <= exponent <= most and exponent == int(exponent):
        shape = b.broadcast_shape([x.shape, y.shape])
        return _multiplied(b, b.reshape(x, shape), int(exponent))
    if y.dtype.is_integer:
        return _float_to_integer(b, x, y) if x.dtype.is_float else _integer_to_integer(b, x, y)
    if x.dtype.is_float:
        wider = max(x.dtype, y.dtype, key=lambda dtype: dtype.bits)
        return b.cast(b.apply("pow", b.cast(x, wider), b.cast(y, wider)), x.dtype)
    rounded = b.cast(b.apply("pow", b.cast(x, FLOAT64), b.cast(y, FLOAT64)), x.dtype)
    if exponent is not None:
        return rounded
    whole = b.cast(y, INT64)
    is_whole = b.apply("eq", b.cast(whole, y.dtype), y)
    return b.apply("select", is_whole, _integer_to_integer(b, x, whole), rounded)


def _multiplied(b: OnnxBuilder, x: Value, exponent: int) -> Value:
    result = x
    for digit in f"{exponent:b}"[1:]:
        result = b.apply("mul", result, result)
        if digit == "1":
            result = b.apply("mul", result, x)
    return result


def _has_bit(b: OnnxBuilder, y: Value, bit: int) -> Value:
    return b.cast(b.apply("and", y, 1 << bit), BOOL)


def _float_to_integer(b: OnnxBuilder, x: Value, y: Value) -> Value:
    """Raises a float to an integer power, taking the sign from the integer itself.

    As a float, a large exponent would lose its last bit, which decides the result's sign.
    """
    magnitude = b.apply("pow", b.apply("abs", x), b.cast(y, x.dtype))
    signed = b.apply("lt", b.apply("min", x, b.apply("div", 1, x)), 0)  # Also for -0.0.
    negative = b.apply("and", signed, _has_bit(b, y, 0))
    return b.apply("select", negative, b.apply("neg", magnitude), magnitude)


def _integer_to_integer(b: OnnxBuilder, x: Value, y: Value) -> Value:
    """Raises an integer to an integer power, exactly and with wrapping.

    A negative exponent gives the reciprocal, rounded towards zero.
    """
    bits = int(y.dtype.highest).bit_length()
    if y.data is not None:
        bits = int(y.data.max(initial=1)).bit_length()
    result = b.apply("select", _has_bit(b, y, 0), x, 1)
    square = x
    for bit in range(1, bits):
        square = b.apply("mul", square, square)
        result = b.apply("mul", result, b.apply("select", _has_bit(b, y, bit), square, 1))
    # Only 1 and -1 have whole reciprocals, and for those the last bit has already decided.
    vanishes = b.apply(
        "and", b.apply("lt", y, 0), b.apply("not", b.apply("eq", b.apply("abs", x), 1))
    )
    return b.apply("select", vanishes, 0, result)
