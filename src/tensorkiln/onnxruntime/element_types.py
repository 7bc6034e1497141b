"""Relates ONNX's codes for element types to ONNX Runtime's names and to NumPy's types."""

from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DTYPES

_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)
"""By code. Asking `onnx` would take longer than loading a cached model."""

_RENAMED = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float4_e2m1fn": "float4e2m1",
}
_CODES = {name: _NAMES.index(_RENAMED.get(name, name.replace("_", ""))) for name in DTYPES}
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}


def type_name(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else _NAMES[0]


def code_of(dtype_name: str) -> int:
    """Returns the code of a type as NumPy names it, or 0 if no compiled model has that type."""
    return _CODES.get(dtype_name, 0)


def numpy_type(code: int) -> np.dtype[Any] | None:
    return _DTYPES[code].numpy if code in _DTYPES else None


def stored_type(element_type: Any) -> np.dtype[Any]:
    """Returns the type of a caller's memory, given as a NumPy type or as ONNX's code for one."""
    code = element_type if isinstance(element_type, int) else code_of(np.dtype(element_type).name)
    # ONNX Runtime packs the types below a byte, where we give each element a whole one.
    if code not in _DTYPES or 1 < _DTYPES[code].bits < 8:
        raise RuntimeError(f"Tensorkiln cannot share memory of the element type {element_type}.")
    return _DTYPES[code].numpy
