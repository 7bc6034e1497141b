"""Spells casts to and from the narrow types as bit arithmetic that vectorises on any processor.

They round once, to even, and treat what is out of range as `ml_dtypes` does.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln.base import dtypes
from tensorkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT16, DType
from tensorkiln.ir.expr import Const, Expr, bitcast, call, cast, const, select

_MANTISSA_BITS, _BIAS = 23, 127
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _Format:
    mantissa_bits: int
    bias: int
    nan: Literal["ieee", "all ones", "minus zero", "none"]
    """Which codes are NaN. Only `ieee` has infinities."""


_FORMATS = {
    dtypes.FLOAT16: _Format(10, 15, "ieee"),
    dtypes.BFLOAT16: _Format(7, 127, "ieee"),
    dtypes.FLOAT8_E5M2: _Format(2, 15, "ieee"),
    dtypes.FLOAT8_E4M3FN: _Format(3, 7, "all ones"),
    dtypes.FLOAT8_E4M3FNUZ: _Format(3, 8, "minus zero"),
    dtypes.FLOAT8_E5M2FNUZ: _Format(2, 16, "minus zero"),
    dtypes.FLOAT6_E2M3: _Format(3, 1, "none"),
    dtypes.FLOAT6_E3M2: _Format(2, 3, "none"),
    dtypes.FLOAT4_E2M1: _Format(1, 1, "none"),
}


def narrow_constant(value: Const) -> Expr:
    storage = _storage(value.dtype)
    code = np.array(value.value, value.dtype.numpy).view(storage.numpy)
    return bitcast(const(code.item(), storage), value.dtype)


def narrow_cast(x: Expr, to: DType, native: Collection[DType | str]) -> Expr:
    """Spells a cast to or from a narrow type.

    `native` are the narrow types that the back end itself casts to and from float32.
    """
    if x.dtype.is_narrow:
        x = cast(x, FLOAT32) if x.dtype in native else _widened(x)
    if not to.is_narrow:
        return cast(x, to)
    if to.is_integer:
        return _from_code(_integer_code(x, to), to)
    x = _rounded_to_odd(x)
    if to in native:
        return cast(x, to)
    return _from_code(_exponent_code(x) if to is dtypes.FLOAT8_E8M0 else _float_code(x, to), to)


def _storage(dtype: DType) -> DType:
    return UINT16 if dtype.size == 2 else UINT8


def _from_code(code: Expr, dtype: DType) -> Expr:
    return bitcast(cast(code, _storage(dtype)), dtype)


def _widened(x: Expr) -> Expr:
    """Converts a narrow value to int32 or float32, which is exact."""
    dtype, code = x.dtype, cast(bitcast(x, _storage(x.dtype)), INT32)
    if dtype.kind == "uint":
        return code & dtype.highest
    if dtype.kind == "int":
        return (code << (32 - dtype.bits)) >> (32 - dtype.bits)
    if dtype is dtypes.BFLOAT16:
        return bitcast(code << 16, FLOAT32)
    if dtype is dtypes.FLOAT8_E8M0:
        power = bitcast(call("max", code << _MANTISSA_BITS, 1 << (_MANTISSA_BITS - 1)), FLOAT32)
        return select(code.equal(0xFF), math.nan, power)

    form, sign = _FORMATS[dtype], 1 << (dtype.bits - 1)
    magnitude, unit = code & (sign - 1), 1 << form.mantissa_bits
    shifted = magnitude << (_MANTISSA_BITS - form.mantissa_bits)
    subnormal = bitcast(cast(magnitude, FLOAT32) * _least_step(form), INT32)
    bits = select(magnitude < unit, subnormal, shifted + ((_BIAS - form.bias) << _MANTISSA_BITS))
    if form.nan == "ieee":
        bits = select(magnitude >= sign - unit, shifted | _INFINITY, bits)
    elif form.nan != "none":
        is_nan = magnitude.equal(sign - 1) if form.nan == "all ones" else code.equal(sign)
        bits = select(is_nan, _NAN, bits)
    return bitcast(bits | ((code & sign) << (32 - dtype.bits)), FLOAT32)


def _least_step(form: _Format) -> float:
    return 2.0 ** (1 - form.bias - form.mantissa_bits)


def _integer_code(x: Expr, dtype: DType) -> Expr:
    if x.dtype.is_float:
        x = select((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0)
        x = cast(x, dtypes.INT8)
    return cast(x, UINT8) & ((1 << dtype.bits) - 1)


def _rounded_to_odd(x: Expr) -> Expr:
    """Converts to float32, setting the last bit if any is lost.

    Rounding that again is the same as rounding once.
    """
    if x.dtype is FLOAT32 or x.dtype is BOOL or x.dtype.bits < _MANTISSA_BITS:
        return cast(x, FLOAT32)
    if x.dtype.is_integer:
        # Whole bytes go. That leaves 16 to 24 bits, and no narrow type has more than 11.
        size = call("abs", cast(x, FLOAT32))
        lost: Expr = const(0, x.dtype)
        for dropped in range(8, x.dtype.bits - 16, 8):
            lost = select(size < 2.0 ** (16 + dropped), lost, (1 << dropped) - 1)
        return cast((x | ((x & lost) + lost)) & ~lost, FLOAT32)
    nearest = cast(x, FLOAT32)
    have, want = call("abs", cast(nearest, FLOAT64)), call("abs", x)
    # A GPU's conversion may drop the sign of a NaN, which decides the result in a type without one.
    bits = bitcast(nearest, INT32)
    bits = select(bitcast(x, INT64) < 0, bits | -(1 << 31), bits)
    return bitcast(
        select(have > want, (bits - 1) | 1, select(have < want, bits | 1, bits)), FLOAT32
    )


def _exponent_code(x: Expr) -> Expr:
    bits, half = bitcast(x, INT32), 1 << (_MANTISSA_BITS - 1)
    nearest = select(bits < half + half // 2, 0, (bits + half) >> _MANTISSA_BITS)
    return select(x > 0, nearest, 0xFF)


def _float_code(x: Expr, dtype: DType) -> Expr:
    form, sign = _FORMATS[dtype], 1 << (dtype.bits - 1)
    bits, dropped = bitcast(x, INT32), _MANTISSA_BITS - form.mantissa_bits
    magnitude, sign_bit = bits & _MAGNITUDE, (bits >> 31) & sign
    rebiased = magnitude - ((_BIAS - form.bias) << _MANTISSA_BITS)
    code = (rebiased + ((1 << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1)) >> dropped
    if form.bias != _BIAS:
        # Added to a number whose last place is the least step, a subnormal rounds to its code.
        rounder = const(_least_step(form) * 2**_MANTISSA_BITS, FLOAT32)
        subnormal = bitcast(call("abs", x) + rounder, INT32) - bitcast(rounder, INT32)
        code = select(rebiased < 1 << _MANTISSA_BITS, subnormal, code)

    is_nan, unit = magnitude > _INFINITY, 1 << form.mantissa_bits
    match form.nan:
        case "ieee":
            return select(is_nan, sign - unit // 2, call("min", code, sign - unit)) | sign_bit
        case "all ones":
            return call("min", code, sign - 1) | sign_bit
        case "minus zero":
            return select(code >= sign, sign, select(code.equal(0), 0, code | sign_bit))
    return select(is_nan, sign_bit ^ sign, call("min", code, sign - 1) | sign_bit)
