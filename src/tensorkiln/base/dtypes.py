"""Defines the element types. Those narrower than a byte take a whole byte each, as in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float


@dataclass(frozen=True, eq=False)
class DType:
    """Describes an element type. There is one instance of each, so `is` and `==` agree."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return extended

    @property
    def size(self) -> int:
        """Gives the bytes per element."""
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Says whether it is only stored, and widened to float32 or int32 for any arithmetic."""
        return self.bits < 32 if self.is_float else self.is_integer and self.bits < 8

    @property
    def lowest(self) -> Scalar:
        """Gives the identity of `max`."""
        if self.is_float:
            return float("-inf")
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> Scalar:
        """Gives the identity of `min`."""
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - (self.kind == "int"))) - 1


BOOL = DType("bool", "bool", 1)
INT8 = DType("int8", "int", 8)
INT16 = DType("int16", "int", 16)
INT32 = DType("int32", "int", 32)
INT64 = DType("int64", "int", 64)
UINT8 = DType("uint8", "uint", 8)
UINT16 = DType("uint16", "uint", 16)
UINT32 = DType("uint32", "uint", 32)
UINT64 = DType("uint64", "uint", 64)
FLOAT32 = DType("float32", "float", 32)
FLOAT64 = DType("float64", "float", 64)

INT2 = DType("int2", "int", 2)
INT4 = DType("int4", "int", 4)
UINT2 = DType("uint2", "uint", 2)
UINT4 = DType("uint4", "uint", 4)
FLOAT16 = DType("float16", "float", 16)
BFLOAT16 = DType("bfloat16", "float", 16)
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 8)
FLOAT8_E4M3FNUZ = DType("float8_e4m3fnuz", "float", 8)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8)
FLOAT8_E5M2FNUZ = DType("float8_e5m2fnuz", "float", 8)
FLOAT8_E8M0 = DType("float8_e8m0fnu", "float", 8)
FLOAT6_E2M3 = DType("float6_e2m3fn", "float", 6)
FLOAT6_E3M2 = DType("float6_e3m2fn", "float", 6)
FLOAT4_E2M1 = DType("float4_e2m1fn", "float", 4)

DTYPES: dict[str, DType] = {
    dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)
}


def dtype_of(numpy_type: DTypeLike) -> DType:
    """Returns the element type for a NumPy one, or raises `KeyError` if there is none."""
    return DTYPES[np.dtype(numpy_type).name]
