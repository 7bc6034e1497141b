"""Schemas for the operators that ONNX Runtime's quantiser and optimiser write into models."""

from __future__ import annotations

from typing import Any, TypeAlias

from onnx import defs, helper

DOMAIN = "com.microsoft"

_TYPES = {
    "T": ("float", "double", "float16", "bfloat16"),
    "F": ("float",),
    "A": ("uint8", "int8"),
    "B": ("uint8", "int8"),
    "C": ("uint8", "int8"),
    "I": ("int32",),
    "Y": ("float", "uint8", "int8"),
}
_Signature: TypeAlias = tuple[str, str, dict[str, Any]]
_BINARY: _Signature = (
    "A:A A_scale:F A_zero:A? B:A B_scale:F B_zero:A? C_scale:F C_zero:A?",
    "C:A",
    {},
)
_SIGNATURES: dict[str, _Signature] = {
    "Gelu": ("X:T", "Y:T", {}),
    "BiasGelu": ("A:T B:T", "C:T", {}),
    "FastGelu": ("X:T bias:T?", "Y:T", {}),
    "QuickGelu": ("X:T", "Y:T", {"alpha": 1.702}),
    "SkipLayerNormalization": (
        "input:T skip:T gamma:T beta:T? bias:T?",
        "output:T mean:F? inv_std_var:F? sum:T?",
        {"epsilon": 1e-12},
    ),
    "QLinearAdd": _BINARY,
    "QLinearMul": _BINARY,
    "QLinearGlobalAveragePool": (
        "X:A x_scale:F x_zero:A y_scale:F y_zero:A",
        "Y:A",
        {"channels_last": 0},
    ),
    "QGemm": (
        "A:A a_scale:F a_zero:A B:B b_scale:F b_zero:B C:I? y_scale:F? y_zero:C?",
        "Y:Y",
        {"alpha": 1.0, "transA": 0, "transB": 0},
    ),
    "DynamicQuantizeMatMul": ("A:F B:B b_scale:F b_zero:B? bias:F?", "Y:F", {}),
    "MatMulIntegerToFloat": ("A:A B:B a_scale:F b_scale:F a_zero:A? b_zero:B? bias:F?", "Y:F", {}),
}
"""Inputs and outputs as `name:type`, with `?` if optional, and the attributes' defaults."""


def microsoft_schema(op_type: str) -> defs.OpSchema | None:
    if op_type not in _SIGNATURES:
        return None
    inputs, outputs, defaults = _SIGNATURES[op_type]
    return defs.OpSchema(
        op_type,
        DOMAIN,
        1,
        inputs=list(map(_parameter, inputs.split())),
        outputs=list(map(_parameter, outputs.split())),
        type_constraints=[
            (name, [f"tensor({each})" for each in types], "") for name, types in _TYPES.items()
        ],
        attributes=[
            defs.OpSchema.Attribute(name, helper.make_attribute(name, value))
            for name, value in defaults.items()
        ],
    )


def _parameter(text: str) -> defs.OpSchema.FormalParameter:
    options = defs.OpSchema.FormalParameterOption
    name, variable = text.removesuffix("?").split(":")
    option = options.Optional if text.endswith("?") else options.Single
    return defs.OpSchema.FormalParameter(name, variable, param_option=option)
