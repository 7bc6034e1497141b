"""Walks a model's nodes, converting each or expanding it as a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TypeAlias

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.base.input_facts import InputFacts
from tensorkiln.frontend.attributes import (
    Attributes,
    attribute_value,
    resolve_references,
)
from tensorkiln.frontend.branching import by_cases
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.definitions import Definitions, LocalFunction
from tensorkiln.frontend.external_data import ExternalData
from tensorkiln.frontend.inputs import InputTypes
from tensorkiln.frontend.interface import fed_inputs, input_item, output_tensors, tensor_inputs
from tensorkiln.frontend.items import Item, OpenRank, map_tensors
from tensorkiln.frontend.limits import check_subgraph_nesting
from tensorkiln.frontend.loading import LoadedModel, Source, load_model
from tensorkiln.frontend.nodes import Body, OnnxNode, blaming, read_body, read_opsets
from tensorkiln.frontend.onnx_core import GraphProto
from tensorkiln.frontend.precision import in_working_precision, is_half_model
from tensorkiln.frontend.registry import AnyConverter
from tensorkiln.frontend.subgraph import Subgraph
from tensorkiln.frontend.tensors import read_stored, read_tensor, unpacked
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.ir.sub_byte import PackedArray
from tensorkiln.runtime.manifest import ResultSpec
from tensorkiln.runtime.signature import InputShapes, fits

_Scope: TypeAlias = dict[str, Item | None]


@dataclass(frozen=True)
class Imported:
    """Holds a model's graph, and what else was learned of its inputs, outputs and precision."""

    graph: Graph
    results: tuple[ResultSpec, ...]
    """How the graph's results make the model's outputs, unless all are tensors."""
    dimension_names: Mapping[str, str]
    """The model's own text for each of the inputs' symbols that is spelled otherwise."""
    defaults: Mapping[str, Array]
    """The initialisers of those of the graph's inputs that have one."""
    is_half: bool
    """Whether the model multiplies by its weights in float16 or bfloat16."""
    wide_sources: frozenset[str]
    """The nodes that have no 16-bit operand. Even a 16-bit model needs their precision."""


def read_model(
    source: Source | LoadedModel,
    input_shapes: InputShapes | None = None,
    known: InputFacts | None = None,
) -> Imported:
    """Makes the graph of an ONNX model. `input_shapes` fixes dimensions that it leaves open.

    Types are inferred from the inputs alone: what the model declares about other values is ignored.
    Raises `ModelError` for a bad model, and `InputError` for shapes that do not fit it.
    """
    model, known = load_model(source), known or InputFacts()
    graph, shapes = model.proto.graph, {} if input_shapes is None else input_shapes
    if not graph.output or not all(info.name for info in graph.output):
        raise ModelError("the model has no outputs, or one without a name")
    body, definitions, files = (
        body_of(model),
        Definitions(model.proto),
        ExternalData(model.path, model.files),
    )
    definitions.survey(body)
    fed = fed_inputs(
        graph, {*known.allowances.fed, *(shapes if isinstance(shapes, Mapping) else ())}
    )
    inputs = InputTypes(tensor_inputs(fed, known), shapes, known.allowances.unequal)
    used = {name for node in body.nodes for name in node.reads}.union(body.outputs)
    stored = _initialisers(model, used.union(info.name for info in fed), files)
    given = {info.name: unpacked(stored[info.name]) for info in fed if info.name in stored}

    def build() -> Imported:
        b = OnnxBuilder(names=inputs.names)
        b.has_private_caches = known.has_private_caches
        tensors = {name: b.input(name, type) for name, type in inputs.types().items()}
        defaults = {name: given[name] for name, x in tensors.items() if _fits(given.get(name), x)}
        tensors |= {name: b.constant(array) for name, array in known.values.items()}
        scope: _Scope = {name: b.constant(array) for name, array in stored.items()}
        scope |= {info.name: input_item(info, known, tensors) for info in fed}
        outputs = _Importer(b, definitions, files).run(body, scope, None)
        built, results = _finish(b, body.outputs, list(filter(None, outputs)))
        return Imported(
            built,
            results,
            inputs.names.declared,
            defaults,
            is_half_model(b),
            frozenset(b.wide_sources),
        )

    return inputs.names.settle(build)


def _initialisers(
    model: LoadedModel, wanted: set[str], files: ExternalData
) -> dict[str, Array | PackedArray]:
    graph, arrays = model.proto.graph, {}
    stored = [
        *((t.name, t, raw) for t, raw in zip(graph.initializer, model.raw_data, strict=True)),
        *((t.values.name, t, None) for t in graph.sparse_initializer),
    ]
    for name, tensor, raw in stored:
        if name in wanted:
            with blaming(f"initialiser {name!r}"):
                arrays[name] = read_stored(tensor, files, raw)
    return arrays


def _fits(default: Array | None, x: Value) -> bool:
    sizes = [extent if isinstance(extent, int) else None for extent in x.shape]
    return default is not None and default.dtype == x.dtype.numpy and fits(default.shape, sizes)


def body_of(model: LoadedModel) -> Body:
    graph = model.proto.graph
    stored = {
        x.name: x for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))
    }
    given = (*fed_inputs(graph), *stored.values())
    outputs, opsets = [info.name for info in graph.output], read_opsets(model.proto.opset_import)
    return read_body([each.name for each in given], graph.node, outputs, opsets)


def _finish(
    b: OnnxBuilder, names: Sequence[str], outputs: Sequence[Item]
) -> tuple[Graph, tuple[ResultSpec, ...]]:
    results, flat = [], list[tuple[str, Value]]()
    for name, item in zip(names, outputs, strict=True):
        with blaming(f"output {name!r}"):
            result, tensors = output_tensors(b, name, item)
        results.append(result)
        flat += tensors.items()
    graph = b.finish([value for _, value in flat], [name for name, _ in flat])
    return graph, () if all(isinstance(item, Value) for item in outputs) else tuple(results)


class _Importer:
    def __init__(
        self, b: OnnxBuilder, definitions: Definitions, files: ExternalData, depth: int = 0
    ) -> None:
        """Starts an importer for a graph that has `depth` subgraphs around it."""
        self._depth = depth
        self._b, self._definitions, self._files = b, definitions, files

    def run(self, body: Body, scope: _Scope, caller: Attributes | None) -> list[Item | None]:
        """Builds a body's nodes, and returns its outputs.

        `caller` has the calling node's attributes, if it is a function.
        """
        for node in body.nodes:
            if self._ran_by_cases(node, body, scope, caller):
                continue
            label = node.label
            if caller is None:
                self._b.sources = (label,)
            with blaming(label):
                operands = [scope[name] if name else None for name in node.inputs]
                attributes = resolve_references(node.attributes, caller)
                subgraphs = {
                    name: self._subgraph(name, inner, attributes[name].g, scope, caller)
                    for name, inner in node.subgraphs.items()
                }
                results = self._results(node, operands, attributes, subgraphs, body.opsets)
                for name, result in zip_longest(node.outputs, results):
                    if name and result is None:
                        raise ModelError(f"it gives nothing for its output {name!r}")
            short = (self._b.with_short_shape(y) if isinstance(y, Value) else y for y in results)
            scope.update(zip(node.outputs, short, strict=False))
        return [scope[name] if name else None for name in body.outputs]

    def _ran_by_cases(
        self, node: OnnxNode, body: Body, scope: _Scope, caller: Attributes | None
    ) -> bool:
        """Builds the node for each rank of an operand of open rank, and says whether it did."""
        for name in filter(None, node.inputs):
            if isinstance(tensor := scope[name], OpenRank):
                break
        else:
            return False
        alone = replace(body, nodes=(node,), outputs=tuple(filter(None, node.outputs)))

        def build(b: OnnxBuilder, own: _Scope) -> list[Item]:
            importer = _Importer(b, self._definitions, self._files, self._depth)
            return list(filter(None, importer.run(alone, own, caller)))

        results = by_cases(self._b, {x: scope[x] for x in node.reads}, name, tensor, build)
        scope.update(zip(alone.outputs, results, strict=True))
        return True

    def _subgraph(
        self, name: str, body: Body, proto: GraphProto, outer: _Scope, caller: Attributes | None
    ) -> Subgraph:
        check_subgraph_nesting(self._depth + 1)
        constants: dict[str, Value] = {}
        for own, tensor in body.stored:
            with blaming(f"initialiser {own!r}"):
                constants[own] = self._b.constant(read_tensor(tensor, self._files))

        def build(b: OnnxBuilder, operands: Sequence[Item]) -> list[Item]:
            scope: _Scope = {own: b.reached(x, self._b) for own, x in constants.items()}
            scope |= zip(body.inputs, operands, strict=True)
            for own in body.captures:
                item = outer[own]
                scope[own] = item and map_tensors(item, partial(b.reached, owner=self._b))
            sources = b.sources
            try:
                inner = _Importer(b, self._definitions, self._files, self._depth + 1)
                results = inner.run(body, scope, caller)
            finally:
                b.sources = sources
            if None in results:
                raise ModelError(f"{name} returns an input that was left out")
            return list(filter(None, results))

        return Subgraph(name, len(body.inputs), [info.type for info in proto.output], build)

    def _results(
        self,
        node: OnnxNode,
        operands: list[Item | None],
        attributes: Attributes,
        subgraphs: Mapping[str, Subgraph],
        opsets: Mapping[str, int],
    ) -> Sequence[Item | None]:
        found = self._definitions.find(node, opsets)
        if isinstance(found, str):
            raise UnsupportedError(f"the operator {found} is not supported")
        while operands and operands[-1] is None:
            operands.pop()
        if isinstance(found, LocalFunction):
            return self._call(found.body, operands, {**found.defaults, **attributes})
        schema = found.schema
        schema.check(operands, attributes, len(node.outputs))
        completed = {**schema.defaults, **attributes}
        if found.converter:
            convert = partial(self._convert, found.converter, node, completed, subgraphs)
            return in_working_precision(self._b, node.op_type, schema, operands, convert)
        tensors = [x if isinstance(x, Value) else None for x in operands]
        return self._call(schema.body(node, tensors, attributes, opsets), operands, completed)

    def _call(
        self, body: Body, operands: Sequence[Item | None], attributes: Attributes
    ) -> list[Item | None]:
        if len(operands) > len(body.inputs):
            raise ModelError(f"it has {len(operands)} inputs, but takes {len(body.inputs)}")
        scope: _Scope = dict.fromkeys(body.inputs)
        scope.update(zip(body.inputs, operands, strict=False))
        return self.run(body, scope, attributes)

    def _convert(
        self,
        converter: AnyConverter,
        node: OnnxNode,
        attributes: Attributes,
        subgraphs: Mapping[str, Subgraph],
        operands: Sequence[Item | None],
    ) -> Sequence[Item]:
        if unknown := attributes.keys() - converter.attributes:
            raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
        keywords = {
            name: subgraphs.get(name) or attribute_value(name, a, self._files)
            for name, a in attributes.items()
        }
        self._b.wanted_results = tuple(map(bool, node.outputs))
        results = converter(self._b, *operands, **keywords)
        return (results,) if isinstance(results, Item) else results
