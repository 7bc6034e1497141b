"""Divides by a constant with a multiplication, which is many times faster.

The result may be one unit in the last place off, so this is only for values that go into an
approximation. A quotient that may be rounded or compared must stay exact.
"""

from __future__ import annotations

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.ir.expr import Call, Const, Expr, call

_WIDEST = 2.0**100
"""Beyond it, a reciprocal would be near the end of float32's range."""


def without_division(value: Expr) -> Expr:
    """Replaces a float32 quotient by a constant with a product. Any other value stays."""
    if not isinstance(value, Call) or value.op != "div" or value.dtype is not FLOAT32:
        return value
    dividend, divisor = value.operands
    if not isinstance(divisor, Const) or not 1 / _WIDEST < abs(divisor.value) < _WIDEST:
        return value
    return call("mul", dividend, 1 / divisor.value)
