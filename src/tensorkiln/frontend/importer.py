"""Walks a model's nodes, converting each or expanding it as a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import tensorkiln.frontend.converters  # noqa: F401
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.attributes import (
    Attributes,
    attribute_value,
    check_names,
    resolve_references,
)
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.definitions import Definitions, LocalFunction
from tensorkiln.frontend.external_data import ExternalData
from tensorkiln.frontend.inputs import input_types
from tensorkiln.frontend.loading import Source, load_model
from tensorkiln.frontend.nodes import Body, OnnxNode, blaming, read_body, read_opsets
from tensorkiln.frontend.registry import Converter
from tensorkiln.frontend.tensors import read_tensor
from tensorkiln.graph.ir import Graph, Value


def import_model(source: Source, input_shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """The graph of an ONNX model, with `input_shapes` fixing dimensions that it leaves open.

    Types are inferred from the inputs alone: what the model declares about other values is ignored.
    Raises `ModelError` for a bad model, and `InputError` for shapes that do not fit it.
    """
    model = load_model(source)
    graph = model.proto.graph
    if not graph.output or not all(info.name for info in graph.output):
        raise ModelError("the model has no outputs, or one without a name")
    stored = [
        *((t.name, t, raw) for t, raw in zip(graph.initializer, model.raw_data, strict=True)),
        *((t.values.name, t, None) for t in graph.sparse_initializer),
    ]
    constants = {name for name, _, _ in stored}
    fed = [info for info in graph.input if info.name not in constants]
    body = read_body(
        [*(info.name for info in fed), *(name for name, _, _ in stored)],
        graph.node,
        [info.name for info in graph.output],
        read_opsets(model.proto.opset_import),
    )
    definitions = Definitions(model.proto)
    definitions.survey(body)

    b, files = OnnxBuilder(), ExternalData(model.path)
    types = input_types(fed, {} if input_shapes is None else input_shapes)
    scope: dict[str, Value | None] = {name: b.input(name, type) for name, type in types.items()}
    used = {name for node in body.nodes for name in node.inputs}.union(body.outputs)
    for name, tensor, raw in stored:
        if name in used:
            with blaming(f"initialiser {name!r}"):
                scope[name] = b.constant(read_tensor(tensor, files, raw))
    outputs = _Importer(b, definitions, files).run(body, scope, None)
    return b.finish(list(filter(None, outputs)), body.outputs)


class _Importer:
    def __init__(self, b: OnnxBuilder, definitions: Definitions, files: ExternalData) -> None:
        self._b, self._definitions, self._files = b, definitions, files

    def run(
        self, body: Body, scope: dict[str, Value | None], caller: Attributes | None
    ) -> list[Value | None]:
        """The body's outputs. `caller` has the calling node's attributes, if it is a function."""
        for node in body.nodes:
            label = node.label
            if caller is None:
                self._b.sources = (label,)
            with blaming(label):
                operands = [scope[name] if name else None for name in node.inputs]
                attributes = resolve_references(node.attributes, caller)
                results = self._results(node, operands, attributes, body.opsets)
                for name, result in zip_longest(node.outputs, results):
                    if name and result is None:
                        raise ModelError(f"it gives nothing for its output {name!r}")
            scope.update(zip(node.outputs, results, strict=False))
        return [scope[name] if name else None for name in body.outputs]

    def _results(
        self,
        node: OnnxNode,
        operands: list[Value | None],
        attributes: Attributes,
        opsets: Mapping[str, int],
    ) -> Sequence[Value | None]:
        found = self._definitions.find(node, opsets)
        if isinstance(found, str):
            raise UnsupportedError(f"the operator {found} is not supported")
        while operands and operands[-1] is None:
            operands.pop()
        if isinstance(found, LocalFunction):
            check_names(attributes, found.attribute_names, "the function")
            return self._call(found.body, operands, {**found.defaults, **attributes})
        schema = found.schema
        schema.check(operands, attributes, len(node.outputs))
        completed = {**schema.defaults, **attributes}
        if found.converter:
            return self._convert(found.converter, node, operands, completed)
        return self._call(schema.body(node, operands, attributes, opsets), operands, completed)

    def _call(
        self, body: Body, operands: Sequence[Value | None], attributes: Attributes
    ) -> list[Value | None]:
        if len(operands) > len(body.inputs):
            raise ModelError(f"it has {len(operands)} inputs, but takes {len(body.inputs)}")
        scope: dict[str, Value | None] = dict.fromkeys(body.inputs)
        scope.update(zip(body.inputs, operands, strict=False))
        return self.run(body, scope, attributes)

    def _convert(
        self,
        converter: Converter,
        node: OnnxNode,
        operands: Sequence[Value | None],
        attributes: Attributes,
    ) -> Sequence[Value]:
        if unknown := attributes.keys() - converter.attributes:
            raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
        keywords = {name: attribute_value(name, a, self._files) for name, a in attributes.items()}
        self._b.wanted_results = tuple(map(bool, node.outputs))
        results = converter.convert(self._b, *operands, **keywords)
        return (results,) if isinstance(results, Value) else results
