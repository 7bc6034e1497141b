"""Rebuilds a graph with its layers in integers, and measures what that costs each of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, INT8, INT32, Array
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.notices import warn
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import operators
from tensorkiln.passes.integer_layers import always_sees_an_element
from tensorkiln.quantise.calibration import (
    HIGHEST,
    LOWEST,
    Compile,
    Feeds,
    Statistics,
    measure,
    observer,
)
from tensorkiln.quantise.layers import FloatLayer, find_layers
from tensorkiln.quantise.scales import to_integers
from tensorkiln.runtime.manifest import QuantisedLayer

_ALARMING_ERROR = 0.3
"""About twice the worst of ResNet-18, whose predictions survive."""


class _Codes(NamedTuple):
    value: Value
    exponent: int


def quantise(
    graph: Graph,
    feeds: Sequence[Feeds],
    stays_float: Callable[[Node], bool] | None,
    compile: Compile,
) -> tuple[Graph, tuple[QuantisedLayer, ...]]:
    if not (layers := find_layers(graph, stays_float)):
        raise UnsupportedError(
            "The model has no layer to quantise: a float32 convolution without groups, or a "
            "product with constant weights. The first convolution and the classifier stay float "
            "unless float_layers says otherwise."
        )
    axes = [
        (x, layer.channel_axis)
        for layer in layers
        for x in (layer.input, layer.residual, layer.result)
        if x
    ]
    floats = observer(graph, (value for value, _ in axes), compile)
    rewriter = _Rewriter(measure(axes, lambda: map(floats, feeds)))
    rebuilt = rewriter.rebuild(graph, layers)

    codes = [rewriter.codes[layer.result] for layer in layers]
    whole = rewriter.finish([each.value for each in codes])
    integers = observer(whole, whole.outputs, compile)
    noise, signal = np.zeros(len(layers)), np.zeros(len(layers))
    for wanted, found in ((floats(each), integers(each)) for each in feeds):
        for n, (layer, (value, exponent)) in enumerate(zip(layers, codes, strict=True)):
            exact = wanted[layer.result].astype(np.float64)
            noise[n] += np.square(found[value] * 2.0**-exponent - exact).sum()
            signal[n] += np.square(exact).sum()
    errors = np.sqrt(noise / np.where(signal > 0, signal, 1)).tolist()
    for layer, error in zip(layers, errors, strict=True):
        if error > _ALARMING_ERROR:
            warn(
                f"Quantised, {layer.product.sources[0]} is {error:.0%} off on the calibration "
                "data. Check the model's accuracy, and name layers to leave in float_layers."
            )
            break
    return rebuilt, tuple(
        QuantisedLayer(x.product.sources[0], 2.0**-y.exponent, rewriter.weight_errors[x], error)
        for x, y, error in zip(layers, codes, errors, strict=True)
    )


class _Rewriter(Builder):
    """Builds the graph whose layers are in integers.

    A tensor may be needed both as floats and as codes. Whichever is not, is dead code.
    """

    def __init__(self, seen: Mapping[tuple[Value, int], Statistics]) -> None:
        super().__init__()
        self.codes: dict[Value, _Codes] = {}
        self.weight_errors: dict[FloatLayer, float] = {}
        self._statistics = seen
        self._floats: dict[Value, Value] = {}

    def rebuild(self, graph: Graph, layers: Sequence[FloatLayer]) -> Graph:
        new = self._floats = {value: self.input(value.name, value.type) for value in graph.inputs}
        owners = {node: layer for layer in layers for node in layer.nodes}
        made: set[Value] = set()
        for node in graph.nodes:
            self.sources = node.sources
            if node in owners and node is not owners[node].nodes[-1]:
                continue
            if node in owners:
                codes = self._layer(owners[node])
            elif _keeps_codes(node) and node.inputs[0] in made:
                value, exponent = self.codes[node.inputs[0]]
                codes = _Codes(self.apply(node.op, value, **node.attributes), exponent)
            else:
                inputs, types = [new.get(x, x) for x in node.inputs], [x.type for x in node.outputs]
                copy = self.add(node.op, inputs, node.attributes, types, node.subgraphs)
                new.update(zip(node.outputs, copy.outputs, strict=True))
                continue
            made.add(node.outputs[0])
            self.sources = node.sources[-1:]
            self.codes[node.outputs[0]], widened = (
                codes,
                self.apply("cast", codes.value, to=FLOAT32),
            )
            new[node.outputs[0]] = self.apply("mul", widened, 2.0**-codes.exponent)
        return self.finish([new.get(x, x) for x in graph.outputs], graph.output_names)

    def _coded(self, value: Value, axis: int) -> _Codes:
        if value not in self.codes:
            self.sources = value.node.sources[-1:] if value.node else self.sources
            exponent = self._statistics[value, axis].exponent
            scaled = self.apply("round", self.apply("mul", self._floats[value], 2.0**exponent))
            self.codes[value] = _Codes(self._narrowed(scaled, LOWEST, HIGHEST), exponent)
        return self.codes[value]

    def _narrowed(self, value: Value, low: int, high: int) -> Value:
        return self.apply("cast", self.apply("min", self.apply("max", value, low), high), to=INT8)

    def _layer(self, layer: FloatLayer) -> _Codes:
        axis, product = layer.channel_axis, layer.product
        self.sources = product.sources
        x = self._coded(layer.input, axis)
        skip = self._coded(layer.residual, axis) if layer.residual else None
        seen, wanted = (self._statistics[value, axis] for value in (layer.input, layer.result))
        found = to_integers(
            layer, seen, x.exponent, skip.exponent if skip else None, wanted.exponent
        )
        self.weight_errors[layer] = found.weight_error

        def per_channel(array: Array) -> Value:
            return self.constant(array.reshape(-1, *[1] * (layer.result.rank - 1 - axis)), INT32)

        self.sources, zero = product.sources, self.constant(0, INT8)
        weights = self.constant(found.weights if product.op.name == "conv" else found.weights.T)
        sums = self.apply(
            f"integer_{product.op}", x.value, weights, zero, zero, **product.attributes
        )
        self.sources = tuple(dict.fromkeys(x for node in layer.nodes for x in node.sources))
        sums = self.apply("add", sums, per_channel(found.bias))
        if skip:
            exponent = min(skip.exponent, int(found.sums.min()))
            # Not `apply`, which would share it with another layer, and so leave it to neither.
            (term,) = self.add(
                operators()["cast"], [skip.value], {"to": INT32}, [sums.type]
            ).outputs
            if exponent < skip.exponent:
                term = self.apply("shr", term, min(skip.exponent - exponent, 31))
            sums = self.apply(
                "add", sums, self.apply("shl", term, per_channel(found.sums - exponent))
            )
        sums = self.apply("shr", sums, per_channel(found.sums - found.result))
        bounds = np.array([layer.bounds.get("max", -np.inf), layer.bounds.get("min", np.inf)])
        low, high = np.clip(np.rint(np.ldexp(bounds, found.result)), LOWEST, HIGHEST)
        return _Codes(self._narrowed(sums, int(low), int(high)), found.result)


def _keeps_codes(node: Node) -> bool:
    if node.op.name == "pool":
        return always_sees_an_element(node.attributes)
    return node.op.name in ("reshape", "transpose", "slice")
