"""Declares schemas for what ONNX Runtime runs in the default domain, but the standard lacks.

Most were experimental operators of the first opsets. The normalisations are its optimiser's.
"""

from __future__ import annotations

from tensorkiln.frontend.onnx_core import defs
from tensorkiln.frontend.signatures import AttrType, Declared, Signature, declared_schema

_FLOATS = ("float", "double", "float16", "bfloat16")
_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_TYPES = {
    "T": _FLOATS,
    "V": _FLOATS,
    "U": ("float", "double"),
    "I": ("int32", "int64"),
    "E": (*_FLOATS, *_INTEGERS, "bool"),
}
_NORMALISING: Declared = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_SIGNATURES: dict[str, Signature] = {
    "Affine": ("X:T", "Y:T", {"alpha": 1.0, "beta": 0.0}),
    "Crop": ("input:T", "output:T", {"border!": AttrType.INTS, "scale": AttrType.INTS}),
    "DynamicSlice": ("data:E starts:I ends:I axes:I?", "output:E", {}),
    "ImageScaler": ("input:T", "output:T", {"scale": 1.0, "bias": AttrType.FLOATS}),
    "LayerNormalization": ("X:T Scale:V B:V?", "Y:V Mean:U? InvStdDev:U?", _NORMALISING),
    "MeanVarianceNormalization": (
        "input:T",
        "output:T",
        {"across_channels": 0, "normalize_variance": 1},
    ),
    "MemcpyFromHost": ("X:E", "Y:E", {}),
    "MemcpyToHost": ("X:E", "Y:E", {}),
    "ParametricSoftplus": ("X:T", "Y:T", {"alpha!": AttrType.FLOAT, "beta!": AttrType.FLOAT}),
    "Scale": ("input:T", "output:T", {"scale": 1.0}),
    "ScaledTanh": ("input:T", "output:T", {"alpha!": AttrType.FLOAT, "beta!": AttrType.FLOAT}),
    "SimplifiedLayerNormalization": ("X:T scale:V", "Y:V inv_std_var:U?", _NORMALISING),
    "ThresholdedRelu": ("X:T", "Y:T", {"alpha": 1.0}),
}
LEGACY_OPERATORS = tuple(_SIGNATURES)


def legacy_schema(op_type: str) -> defs.OpSchema | None:
    if op_type not in _SIGNATURES:
        return None
    return declared_schema("", op_type, _SIGNATURES[op_type], _TYPES)
