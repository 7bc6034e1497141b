"""Defines the ways to cast to an 8-bit float that differ from a plain `cast`."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT64, UINT8, DType
from tensorkiln.ir.expr import Expr, bitcast, call, cast, select
from tensorkiln.ops.elementwise import elementwise

_MANTISSA_BITS, _BIAS = 52, 1023
_MOST_EXPONENT = 127
ROUND_MODES = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}
"""What each adds to the mantissa of a float64, before that is dropped."""


def _saturating_cast(x: Expr, *, to: DType, infinities: bool) -> Expr:
    """Casts, clamping numbers past the largest to it, and infinities too if that is asked."""
    x = cast(x, FLOAT64 if x.dtype is FLOAT64 else FLOAT32)
    values = np.arange(256, dtype=np.uint8).view(to.numpy).astype(np.float32)
    largest = float(values[np.isfinite(values)].max())
    clamped = call("min", call("max", x, -largest), largest)
    return cast(clamped if infinities else select(call("abs", x) < float("inf"), clamped, x), to)


def _power_of_two(x: Expr, *, round_mode: str, saturate: bool) -> Expr:
    """Converts the magnitude to E8M0.

    Out of range, zero included, is the nearest end with `saturate`, or else NaN.
    """
    size = call("abs", cast(x, FLOAT64))
    clamped = call("min", call("max", size, 2.0**-_MOST_EXPONENT), 2.0**_MOST_EXPONENT)
    exponent = ((bitcast(clamped, INT64) + ROUND_MODES[round_mode]) >> _MANTISSA_BITS) - _BIAS
    code = select(size.equal(size if saturate else clamped), exponent + _MOST_EXPONENT, 0xFF)
    return bitcast(cast(code, UINT8), FLOAT8_E8M0)


saturating_cast = elementwise("saturating_cast", _saturating_cast)
power_of_two = elementwise("power_of_two", _power_of_two)
