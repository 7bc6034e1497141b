"""Defines each scalar operation by a NumPy function, which code generators must agree with.

Integers wrap. `div` and `rem` of integers round towards zero, and give 0 for a zero divisor.
`min` and `max` propagate NaN. Shifts by the type's width or more shift everything out. A cast from
float to integer rounds towards zero and saturates, with NaN giving 0. Integers narrower than a
byte take 0 for any float out of their range, as in `ml_dtypes`, which defines the narrow floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import BOOL, FLOAT32, INT32, Array, DType


@dataclass(frozen=True)
class ScalarOp:
    arity: int
    kinds: frozenset[str]
    """The kinds of element type that it takes. All operands have one type."""
    evaluate: Callable[..., Any]
    compares: bool = False
    """Whether the result is a bool, and not of the operands' type."""
    costly: bool = False
    """Whether computing it again is dearer than loading it."""


DECAY_FLOOR = -87.3

_FLOATS = frozenset({"float"})
_INTEGERS = frozenset({"int", "uint"})
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {"bool"}
_ALL = _NUMBERS | _BITS


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind in "iu":
        return (a - np.fmod(a, b)) // b
    return a / b


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Any:
    return (a.astype(np.float64) * b + c).astype(a.dtype)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Any]:
    each = np.frompyfunc(function, 1, 1)
    return lambda a: np.asarray(each(a.astype(np.float64)), np.float64).astype(a.dtype)


def _decay(a: Array) -> Any:
    """Computes `exp` of a number that is not positive, with zero for a subnormal float32."""
    result = np.exp(a)
    return np.where(a < DECAY_FLOOR, 0, result) if a.dtype == np.float32 else result


def _sigmoid(a: Array) -> Any:
    return (1 / (1 + np.exp(-a.astype(np.float64)))).astype(a.dtype)


LIBM_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": _from_math(math.erf),
    "expm1": np.expm1,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(2, _NUMBERS, np.add),
    "sub": ScalarOp(2, _NUMBERS, np.subtract),
    "mul": ScalarOp(2, _NUMBERS, np.multiply),
    "div": ScalarOp(2, _NUMBERS, _divide, costly=True),
    "rem": ScalarOp(2, _NUMBERS, np.fmod, costly=True),
    "min": ScalarOp(2, _ALL, np.minimum),
    "max": ScalarOp(2, _ALL, np.maximum),
    "larger": ScalarOp(2, _FLOATS, np.fmax),  # Either operand, if one is NaN.
    "neg": ScalarOp(1, _NUMBERS, np.negative),
    "abs": ScalarOp(1, _NUMBERS, np.abs),
    "fma": ScalarOp(3, _FLOATS, _fused_multiply_add),  # May round once or twice.
    "floor": ScalarOp(1, _FLOATS, np.floor),
    "ceil": ScalarOp(1, _FLOATS, np.ceil),
    "trunc": ScalarOp(1, _FLOATS, np.trunc),
    "round": ScalarOp(1, _FLOATS, np.rint),  # Halves go to the even neighbour.
    "sqrt": ScalarOp(1, _FLOATS, np.sqrt, costly=True),
    "pow": ScalarOp(2, _FLOATS, np.power, costly=True),
    "decay": ScalarOp(1, _FLOATS, _decay, costly=True),
    "sigmoid": ScalarOp(1, _FLOATS, _sigmoid, costly=True),
    "erfc": ScalarOp(1, _FLOATS, _from_math(math.erfc), costly=True),
    "eq": ScalarOp(2, _ALL, np.equal, compares=True),
    "lt": ScalarOp(2, _ALL, np.less, compares=True),
    "le": ScalarOp(2, _ALL, np.less_equal, compares=True),
    "and": ScalarOp(2, _BITS, np.bitwise_and),
    "or": ScalarOp(2, _BITS, np.bitwise_or),
    "xor": ScalarOp(2, _BITS, np.bitwise_xor),
    "not": ScalarOp(1, _BITS, np.invert),
    "shl": ScalarOp(2, _INTEGERS, np.left_shift),
    "shr": ScalarOp(2, _INTEGERS, np.right_shift),
    **{name: ScalarOp(1, _FLOATS, fn, costly=True) for name, fn in LIBM_FUNCTIONS.items()},
}


def working_type(dtype: DType) -> DType:
    """Returns the type in which arithmetic on `dtype` is done."""
    return (FLOAT32 if dtype.is_float else INT32) if dtype.is_narrow else dtype


def convert(array: Array, source: DType, target: DType) -> Array:
    """Converts an array to another type, which defines what a cast means."""
    if source.is_narrow:
        array = array.astype(working_type(source).numpy)
    if target.is_narrow and target.is_integer:
        if source.is_float:
            array = np.where((array > target.lowest - 1) & (array < target.highest + 1), array, 0)
        return np.asarray(array.astype(np.int8).view(np.uint8) % (1 << target.bits)).view(
            target.numpy
        )
    if target is BOOL:
        return np.asarray(array != 0)
    if source.is_float and target.is_integer:
        wide = np.trunc(array.astype(np.float64))
        too_high, too_low = wide >= float(target.highest), wide <= float(target.lowest)
        inside = np.where(too_high | too_low | np.isnan(wide), 0, wide).astype(target.numpy)
        highest, lowest = (np.array(v, target.numpy) for v in (target.highest, target.lowest))
        return np.where(too_high, highest, np.where(too_low, lowest, inside))
    return array.astype(target.numpy)
