"""Finds what each node means, and all that stands in a model's way, before anything is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.attributes import Attributes
from tensorkiln.frontend.limits import (
    MAX_EXPANDED_NODES,
    MAX_NESTING,
    OLDER_OPERATORS,
    OLDEST_OPSET,
)
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.nodes import (
    Body,
    OnnxNode,
    blaming,
    domain_name,
    function_body,
    read_opsets,
)
from tensorkiln.frontend.onnx_core import FunctionProto, ModelProto
from tensorkiln.frontend.registry import AnyConverter, find_converter
from tensorkiln.frontend.schemas import NEWEST_OPSET, Schema, find_schema

_NAMED_NODES = 3
_FunctionKey: TypeAlias = tuple[str, str, str]


@dataclass(frozen=True)
class StandardOperator:
    schema: Schema
    converter: AnyConverter | None
    """Without one, the schema's body is expanded."""


@dataclass(frozen=True, eq=False)
class LocalFunction:
    body: Body
    defaults: Attributes


Definition: TypeAlias = StandardOperator | LocalFunction


@dataclass(frozen=True)
class _Expansion:
    nodes: int
    depth: int


class Definitions:
    def __init__(self, model: ModelProto) -> None:
        self._opsets = read_opsets(model.opset_import)
        self._protos: dict[_FunctionKey, FunctionProto] = {}
        for proto in model.functions:
            key = (domain_name(proto.domain), proto.name, proto.overload)
            if key in self._protos:
                raise ModelError(f"the model has two functions named {proto.name!r}")
            self._protos[key] = proto
        self._functions: dict[_FunctionKey, LocalFunction] = {}
        self._expansions: dict[LocalFunction, _Expansion] = {}

    def find(self, node: OnnxNode, opsets: Mapping[str, int]) -> Definition | str:
        """Returns the node's definition, or else a description of its operator, which has none."""
        key = (node.domain, node.op_type, node.overload)
        if key in self._protos:
            if key not in self._functions:
                with blaming(f"function {node.op_type!r}"):
                    self._functions[key] = self._read_function(self._protos[key])
            return self._functions[key]
        if node.overload:
            return f"{node.operator} (the model has no overload {node.overload!r})"
        return _standard_operator(node, opsets.get(node.domain, 1))

    def _read_function(self, proto: FunctionProto) -> LocalFunction:
        defaults = {text(attribute.name): attribute for attribute in proto.attribute_proto}
        return LocalFunction(function_body(proto, self._opsets), defaults)

    def survey(self, body: Body) -> None:
        """Refuses recursion, expansion past the limits, and all unsupported operators at once."""
        missing: dict[str, list[str]] = {}
        if self._measure(body, (), missing).nodes - len(body.nodes) > MAX_EXPANDED_NODES:
            raise UnsupportedError(
                f"the model's functions expand past the limit of {MAX_EXPANDED_NODES:,} nodes"
            )
        if missing:
            lines = (f"\n  {operator}: {_some_of(nodes)}" for operator, nodes in missing.items())
            raise UnsupportedError(f"these operators are not supported:{''.join(sorted(lines))}")

    def _measure(
        self, body: Body, callers: tuple[LocalFunction, ...], missing: dict[str, list[str]]
    ) -> _Expansion:
        nodes, depth = len(body.nodes), 0
        for node in body.nodes:
            for subgraph in node.subgraphs.values():
                within = self._measure(subgraph, callers, missing)
                nodes, depth = nodes + within.nodes, max(depth, within.depth)
            found = self.find(node, body.opsets)
            if isinstance(found, str):
                missing.setdefault(found, []).append(node.nickname)
            elif isinstance(found, LocalFunction):
                if found in callers:
                    raise ModelError(f"{node.label}: the function is recursive")
                if found not in self._expansions and len(callers) < MAX_NESTING:
                    self._expansions[found] = self._measure(found.body, (*callers, found), missing)
                inner = self._expansions.get(found)
                if inner is None or len(callers) + 1 + inner.depth > MAX_NESTING:
                    raise UnsupportedError(
                        f"{node.label}: functions nest past the limit of {MAX_NESTING} levels"
                    )
                nodes, depth = nodes + inner.nodes, max(depth, 1 + inner.depth)
        return _Expansion(nodes, depth)


def _standard_operator(node: OnnxNode, opset: int) -> StandardOperator | str:
    if not node.domain and opset > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opset}, but the installed onnx package only knows those up to "
            f"{NEWEST_OPSET}"
        )
    schema = find_schema(node.domain, node.op_type, opset)
    if schema is None:
        return node.operator if node.domain else f"{node.operator} (not in opset {opset})"
    converter = find_converter(node.domain, node.op_type, opset)
    if converter is None and not schema.has_body:
        return node.operator
    if not node.domain and opset < OLDEST_OPSET and node.op_type not in OLDER_OPERATORS:
        oldest = find_schema(node.domain, node.op_type, OLDEST_OPSET)
        if oldest and oldest.since != schema.since:
            return f"{node.operator} (before opset {oldest.since}: use onnx.version_converter)"
    return StandardOperator(schema, converter)


def _some_of(nodes: list[str]) -> str:
    others = len(nodes) - _NAMED_NODES
    return ", ".join(nodes[:_NAMED_NODES]) + (f" and {others} more" if others > 0 else "")
