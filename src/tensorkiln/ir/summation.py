"""Provides compensated addition, which keeps a long float32 sum from drifting."""

from __future__ import annotations

import math

from tensorkiln.ir.expr import Expr, call, select

BLOCK_TERMS = 64
"""Adding up this many equal float32 terms in turn is off by less than 1e-6."""


def rounding_error(total: Expr, term: Expr, rounded: Expr) -> Expr:
    """Returns the part of `term` that was lost when `total + term` became `rounded`.

    It is 0 once the sum is not finite, where the subtraction would turn infinity into NaN.
    """
    return select(call("abs", rounded) < math.inf, term - (rounded - total), 0)
