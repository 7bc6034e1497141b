"""Defines a short notation for the schemas of operators that the `onnx` package does not have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorkiln.frontend.onnx_core import AttributeProto, defs

AttrType = defs.OpSchema.AttrType
Declared: TypeAlias = Mapping[str, int | float | str | defs.OpSchema.AttrType]
Signature: TypeAlias = tuple[str, str, Declared]
"""The inputs, the outputs and the attributes.

A parameter is `name:type`, then `?` if it is optional or `*` if it repeats. An attribute has its
default, or else its type. `!` after its name makes it required.
"""


def declared_schema(
    domain: str, op_type: str, signature: Signature, variables: Mapping[str, Sequence[str]]
) -> defs.OpSchema:
    """Makes an operator's schema from its signature.

    `variables` has the element types that each of the parameters' types stands for.
    """
    inputs, outputs, attributes = signature
    return defs.OpSchema(
        op_type,
        domain,
        1,
        inputs=list(map(_parameter, inputs.split())),
        outputs=list(map(_parameter, outputs.split())),
        type_constraints=[
            (name, [f"tensor({each})" for each in types], "") for name, types in variables.items()
        ],
        attributes=[_attribute(name, given) for name, given in attributes.items()],
    )


def _parameter(text: str) -> defs.OpSchema.FormalParameter:
    options = defs.OpSchema.FormalParameterOption
    name, variable = text.rstrip("?*").split(":")
    option = {"?": options.Optional, "*": options.Variadic}.get(text[-1], options.Single)
    return defs.OpSchema.FormalParameter(
        name, variable, param_option=option, is_homogeneous=option != options.Variadic
    )


def _attribute(
    name: str, given: int | float | str | defs.OpSchema.AttrType
) -> defs.OpSchema.Attribute:
    if isinstance(given, AttrType):
        return defs.OpSchema.Attribute(name.rstrip("!"), given, required=name.endswith("!"))
    if isinstance(given, str):
        default = AttributeProto(name=name, type=AttributeProto.STRING, s=given.encode())
    elif isinstance(given, int):
        default = AttributeProto(name=name, type=AttributeProto.INT, i=given)
    else:
        default = AttributeProto(name=name, type=AttributeProto.FLOAT, f=given)
    return defs.OpSchema.Attribute(name, default)
