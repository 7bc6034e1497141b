"""Reads what a model declares, as plain data that the cache can give back without `onnx`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.dimension_names import is_a_name
from tensorkiln.frontend.inputs import check_given
from tensorkiln.frontend.interface import (
    declared_output,
    declared_spec,
    fed_inputs,
    metadata_of,
    optional_inputs,
)
from tensorkiln.frontend.onnx_core import GraphProto, ModelProto
from tensorkiln.frontend.state_pairs import StateOption, state_pairs
from tensorkiln.frontend.state_shapes import describe_state
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.signature import InputShapes


def assumptions_of(graph: GraphProto, input_shapes: InputShapes) -> dict[str, Any]:
    """Returns the arguments of `Assumptions`."""
    optional = {x.name for x in optional_inputs(graph)}.difference(input_shapes)
    shapes = {}
    for info in graph.input:
        with suppress(ModelError):  # An initialiser needs no declaration until it is fed.
            shapes[info.name] = declared_spec(info).shape
    uses, open_names = Counter[str](), set()
    for input, shape in shapes.items():
        for name, size in zip(shape, input_shapes.get(input, shape), strict=False):
            if isinstance(name, str) and is_a_name(name):
                uses[name] += 1
                open_names |= {name} if size in (name, None, -1) else set()
    repeated = {name for name in open_names if uses[name] > 1}
    axes = {
        input: [name if name in repeated else None for name in shape]
        for input, shape in shapes.items()
        if repeated.intersection(shape)
    }
    return {"optional": sorted(x for x in optional if isinstance(x, str)), "repeated": axes}


def outline_of(model: ModelProto, input_shapes: InputShapes, state: StateOption) -> Any:
    """Returns the fields of `Outline`. It raises if the shapes or the state do not fit."""
    graph = model.graph
    inputs = [declared_spec(info) for info in fed_inputs(graph)]
    outputs = [declared_output(info) for info in graph.output]
    lists = {spec.name for spec in inputs if "sequence" in spec.kind}
    shapes = check_given(
        input_shapes, dict.fromkeys(x.name for x in graph.input if x.name not in lists)
    )
    optional: dict[str, TensorSpec | str] = {}
    for info in optional_inputs(graph):
        try:
            optional[info.name] = declared_spec(info)
        except ModelError as error:
            optional[info.name] = str(error)
    shaped = [_with_shape(spec, shapes.get(spec.name)) for spec in inputs]
    fields = {
        "inputs": inputs,
        "outputs": outputs,
        "optional": {name: x for name, x in optional.items() if isinstance(name, str)},
        "metadata": metadata_of(model),
        "state": describe_state(state_pairs(graph, state), shaped, outputs),
    }
    return msgspec.to_builtins(fields)


def _with_shape(spec: TensorSpec, given: Sequence[int | None] | None) -> TensorSpec:
    if given is None:
        return spec
    declared = ("?",) * len(given) if spec.shape == ("...",) else spec.shape
    sizes = zip(declared, given, strict=False)
    return replace(spec, shape=tuple(own if size is None else size for own, size in sizes))
