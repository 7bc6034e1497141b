"""Schemas for what ONNX Runtime runs in the default domain, though the standard lacks it.

Most were experimental operators of the first opsets. The normalisations are its optimiser's.
"""

from __future__ import annotations

from typing import Any

from onnx import defs, helper

_FLOATS = ("float", "double", "float16", "bfloat16")
_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_TYPES = {
    "T": _FLOATS,
    "V": _FLOATS,
    "U": ("float", "double"),
    "I": ("int32", "int64"),
    "E": (*_FLOATS, *_INTEGERS, "bool"),
}
_Type = defs.OpSchema.AttrType
_NORMALISING = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_SIGNATURES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Affine": ("X:T", "Y:T", {"alpha": 1.0, "beta": 0.0}),
    "Crop": ("input:T", "output:T", {"border": _Type.INTS, "scale": _Type.INTS}),
    "DynamicSlice": ("data:E starts:I ends:I axes:I?", "output:E", {}),
    "ImageScaler": ("input:T", "output:T", {"scale": 1.0, "bias": _Type.FLOATS}),
    "LayerNormalization": ("X:T Scale:V B:V?", "Y:V Mean:U? InvStdDev:U?", _NORMALISING),
    "MeanVarianceNormalization": (
        "input:T",
        "output:T",
        {"across_channels": 0, "normalize_variance": 1},
    ),
    "MemcpyFromHost": ("X:E", "Y:E", {}),
    "MemcpyToHost": ("X:E", "Y:E", {}),
    "ParametricSoftplus": ("X:T", "Y:T", {"alpha": _Type.FLOAT, "beta": _Type.FLOAT}),
    "Scale": ("input:T", "output:T", {"scale": 1.0}),
    "ScaledTanh": ("input:T", "output:T", {"alpha": _Type.FLOAT, "beta": _Type.FLOAT}),
    "SimplifiedLayerNormalization": ("X:T scale:V", "Y:V inv_std_var:U?", _NORMALISING),
    "ThresholdedRelu": ("X:T", "Y:T", {"alpha": 1.0}),
}
"""Inputs and outputs as `name:type`, with `?` if optional, and each attribute's default or type."""
LEGACY_OPERATORS = tuple(_SIGNATURES)


def legacy_schema(op_type: str) -> defs.OpSchema | None:
    if op_type not in _SIGNATURES:
        return None
    inputs, outputs, attributes = _SIGNATURES[op_type]
    return defs.OpSchema(
        op_type,
        "",
        1,
        inputs=list(map(_parameter, inputs.split())),
        outputs=list(map(_parameter, outputs.split())),
        type_constraints=[
            (name, [f"tensor({each})" for each in types], "") for name, types in _TYPES.items()
        ],
        attributes=[
            defs.OpSchema.Attribute(name, value, required=False)
            if isinstance(value, _Type)
            else defs.OpSchema.Attribute(name, helper.make_attribute(name, value))
            for name, value in attributes.items()
        ],
    )


def _parameter(text: str) -> defs.OpSchema.FormalParameter:
    options = defs.OpSchema.FormalParameterOption
    name, variable = text.removesuffix("?").split(":")
    option = options.Optional if text.endswith("?") else options.Single
    return defs.OpSchema.FormalParameter(name, variable, param_option=option)
