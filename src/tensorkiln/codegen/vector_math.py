"""Spells float32 functions as plain arithmetic, so that they vectorise. All let NaN through.

The coefficients are minimax fits of the relative error. `ERROR_BOUNDS` is what the tests hold the
results to, in units in the last place, rounding included.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import FLOAT32, INT32
from tensorkiln.codegen.reciprocals import without_division
from tensorkiln.ir.expr import Expr, bitcast, call, cast, const, select
from tensorkiln.ir.scalar_ops import DECAY_FLOOR

ERROR_BOUNDS = {"exp": 2, "log": 3, "sigmoid": 4, "tanh": 6, "erf": 7}

_LN2_HIGH = 0.693359375
"""Has so few bits that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in the lowest bits of the sum."""
_MANTISSA_BITS, _BIAS = 23, 127
_ERFC_LIMIT = 8.0


def _float(value: float) -> Expr:
    return const(value, FLOAT32)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates a polynomial whose constant term comes first."""
    result = _float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = call("fma", result, x, coefficient)
    return result


def _clamp(x: Expr, limit: float) -> Expr:
    return call("min", call("max", x, -limit), limit)


def _exp(x: Expr) -> Expr:
    # Masked softmax inputs are replaced outright: underflowing is very slow on some processors.
    vanishes = x < -104
    x = select(vanishes, 0, call("min", x, 89))
    # 2**n is applied in two factors, as n alone can leave the range of normal exponents.
    is_large = x > 0
    rounder = select(is_large, _float(_ROUNDER + _BIAS - 32), _ROUNDER + _BIAS + 32)
    rest = select(vanishes, 0, select(is_large, _float(2.0**32), 2.0**-32))
    return _scaled_exp(x, rounder) * rest


def _decay(x: Expr) -> Expr:
    vanishes = x < DECAY_FLOOR
    return select(vanishes, 0, _scaled_exp(select(vanishes, 0, x), _float(_ROUNDER + _BIAS)))


def _scaled_exp(x: Expr, rounder: Expr) -> Expr:
    """Computes `exp(x)` times a power of two.

    The lowest bits of `rounder` are the biased exponent that the result has when `x` is 0.
    """
    shifted = call("fma", x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = call("fma", n, -_LN2_LOW, call("fma", n, -_LN2_HIGH, x))
    power = bitcast(bitcast(shifted, INT32) << _MANTISSA_BITS, FLOAT32)
    series = (1, 1, 0.499999942, 0.166664312, 0.0416680025, 0.00837416191, 0.00138436465)
    return _polynomial(r, series) * power


def _log(x: Expr) -> Expr:
    is_tiny = x < 2.0**-126
    bits = bitcast(select(is_tiny, x * 2.0**32, x), INT32)
    # x = m * 2**e, with m between the square roots of 1/2 and of 2.
    exponent = (bits - 0x3F3504F3) >> _MANTISSA_BITS
    m = bitcast(bits - (exponent << _MANTISSA_BITS), FLOAT32)
    e = cast(exponent, FLOAT32) - select(is_tiny, _float(32), 0)
    s = (m - 1) / (m + 1)
    log_m = s * _polynomial(s * s, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    finite = call("fma", e, _LN2_HIGH, call("fma", e, _LN2_LOW, log_m))
    special = select(x.equal(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), finite, special)


def _odd_rational(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """Evaluates an odd rational fit, clamped to [-1, 1].

    At `limit` the fit has just passed 1, so large arguments give exactly 1.
    """
    x = _clamp(x, limit)
    square = x * x
    return _clamp(x * _polynomial(square, above) / _polynomial(square, below), 1)


def _tanh(x: Expr) -> Expr:
    above = (1, 0.133810237, 0.0034955868, 2.06090608e-05, 1.33546365e-08)
    below = (1, 0.467143387, 0.0258769765, 0.00032856327, 7.77654748e-07)
    return _odd_rational(x, 9.9, above, below)


def _erf(x: Expr) -> Expr:
    above = (1.12837911, 0.18966794, 0.0526682325, 0.00373839447, 0.000285063434, 2.06646655e-06)
    below = (1, 0.50142163, 0.11381942, 0.0149143739, 0.00115738821, 3.82700164e-05)
    return _odd_rational(without_division(x), 4.2, above, below)


def _erfc(x: Expr) -> Expr:
    """Computes `erfc` with relative precision in the tail, where `1 - erf(x)` has none.

    Below 1e-29 it gives 0. Subnormal results would make the next product many times slower.
    """
    z = call("min", call("abs", x), _ERFC_LIMIT)
    t = 2 / (2 + z)
    series = (
        *(0.282086038, 0.28238195, 0.243055626, 0.202876671, -0.0270728209),
        *(0.27871435, -0.487764067, 0.284846745, -0.0591245356),
    )
    power = _scaled_exp(-z * z, _float(_ROUNDER + _BIAS))
    tail = select(z.equal(_ERFC_LIMIT), 0, t * _polynomial(t, series) * power)
    return select(x < 0, 2 - tail, tail)


def _sigmoid(x: Expr) -> Expr:
    """Computes a quotient of 1 and `exp(-|x|)`, with both scaled up so that tiny results survive.

    At the limit the scaled power is exactly 0, so there is no slow underflow.
    """
    falling = call("max", -call("abs", x), -(_BIAS + 32) * math.log(2))
    small = _scaled_exp(falling, _float(_ROUNDER + _BIAS + 32))
    return select(x < 0, small, 2.0**32) / (2.0**32 + small)


FLOAT32_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "decay": _decay,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "sigmoid": _sigmoid,
}
