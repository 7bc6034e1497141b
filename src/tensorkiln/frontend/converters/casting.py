"""Converts casts between element types."""

from __future__ import annotations

from functools import partial

from tensorkiln.base.dtypes import BOOL, FLOAT8_E8M0, UINT8, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_one_of
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import ONNX_CODES, element_type
from tensorkiln.graph.ir import Value
from tensorkiln.ops.narrowing import ROUND_MODES


def narrowed(b: OnnxBuilder, x: Value, to: DType, saturate: bool, infinities: bool = True) -> Value:
    """Casts `x`. `saturate` only concerns the 8-bit floats: the narrower ones always saturate."""
    if saturate and to.is_float and to.bits == 8:
        return b.apply("saturating_cast", x, to=to, infinities=infinities)
    return b.cast(x, to)


def _cast(
    since: int, b: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Value:
    expect_one_of(round_mode, "round_mode", *ROUND_MODES)
    dtype = element_type(to)
    if dtype is FLOAT8_E8M0:
        return b.apply("power_of_two", x, round_mode=round_mode, saturate=bool(saturate))
    # Before opset 24, an infinity became NaN in the types without a negative zero.
    return narrowed(b, x, dtype, bool(saturate), since >= 24 or not dtype.name.endswith("uz"))


def _cast_like(
    since: int, b: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _cast(since, b, x, to=ONNX_CODES[like.dtype], saturate=saturate, round_mode=round_mode)


CAST = [converter("Cast", since=x)(partial(_cast, x)) for x in (1, 24)]
CAST_LIKE = [converter("CastLike", since=x)(partial(_cast_like, x)) for x in (1, 24)]


@converter("BitCast")
def bit_cast(b: OnnxBuilder, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if len({8 if each is BOOL else each.bits for each in (x.dtype, dtype)}) > 1:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    x = b.cast(x, UINT8) if x.dtype is BOOL else x
    if dtype is BOOL:  # Any byte but 0 is true.
        return b.cast(b.apply("bitcast", x, to=UINT8), BOOL)
    if dtype.is_float or x.dtype.is_float:
        return b.apply("bitcast", x, to=dtype)
    return b.cast(x, dtype)
