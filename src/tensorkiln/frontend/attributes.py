"""Resolves a node's attributes against the calling node's, and makes them plain Python values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.base.text import did_you_mean
from tensorkiln.frontend.external_data import ExternalData
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.nodes import blaming
from tensorkiln.frontend.onnx_core import AttributeProto
from tensorkiln.frontend.tensors import read_tensor

Attributes: TypeAlias = Mapping[str, AttributeProto]


def resolve_references(own: Iterable[AttributeProto], caller: Attributes | None) -> Attributes:
    """Replaces each reference among a node's attributes with the calling node's attribute.

    A reference to an attribute that the calling node lacks leaves this node without it too.
    """
    resolved: dict[str, AttributeProto] = {}
    for attribute in own:
        name, reference = text(attribute.name), attribute.ref_attr_name
        if name in resolved:
            raise ModelError(f"it has two attributes named {name!r}")
        if not reference:
            resolved[name] = attribute
        elif caller is None:
            raise ModelError(f"attribute {name!r} refers to {reference!r} outside any function")
        elif reference in caller:
            resolved[name] = caller[reference]
    return resolved


def check_names(given: Iterable[str], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            raise ModelError(f"{owner} has no attribute {name!r}.{did_you_mean(name, known)}")


def type_name(code: int) -> str:
    return str(AttributeProto.AttributeType.Name(code)).lower()


def attribute_value(name: str, attribute: AttributeProto, files: ExternalData) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return tuple(item.decode(errors="replace") for item in attribute.strings)
        case AttributeProto.TYPE_PROTO:
            return attribute.tp
        case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
            dense = attribute.type == AttributeProto.TENSOR
            with blaming(f"attribute {name!r}"):
                return read_tensor(attribute.t if dense else attribute.sparse_tensor, files)
    raise UnsupportedError(f"attribute {name!r} is a {type_name(attribute.type)}")
