"""Finds the layers to quantise: a product, and what follows it that integers can do as well."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, Array
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.pattern import scalar_of

MOST_TERMS = 1 << 15
"""Their sum stays below 2**29, which leaves room for a bias and a residual as large."""


@dataclass(eq=False)
class FloatLayer:
    """Describes `clip(product(input, weights) + bias + residual, low, high)`."""

    nodes: list[Node]
    weights: Array
    """With the filters first, and then the input's channels."""
    bias: Array
    residual: Value | None = None
    bounds: dict[str, float] = field(default_factory=dict)
    """By the operator that applies each: `max` for the lower one, and `min`."""

    @property
    def product(self) -> Node:
        return self.nodes[0]

    @property
    def input(self) -> Value:
        return self.product.inputs[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]

    @property
    def channel_axis(self) -> int:
        return 1 if self.product.op.name == "conv" else self.result.rank - 1


def find_layers(graph: Graph, stays_float: Callable[[Node], bool] | None) -> list[FloatLayer]:
    """Finds the layers to quantise, in the order that they finish.

    By default the first convolution and the classifier stay float.
    """
    products = [node for node in graph.nodes if node.op.name in ("conv", "matmul")]
    stays_float = stays_float or _sensitive(graph, products).__contains__
    users, layers, taken = graph.users(), [], set[Node]()
    for value in graph.outputs:
        users[value] = []
    for node in products:
        if not stays_float(node) and (weights := _weights(node)) is not None:
            layers.append(layer := FloatLayer([node], weights, np.zeros(len(weights))))
            _extend(layer, users, taken)
    position = {node: number for number, node in enumerate(graph.nodes)}
    return sorted(layers, key=lambda layer: position[layer.nodes[-1]])


def _sensitive(graph: Graph, products: list[Node]) -> list[Node]:
    first = [node for node in products if node.op.name == "conv"][:1]
    for last in products[-1:]:
        scores = math.prod(last.outputs[0].shape[:2])
        if last.op.name == "matmul" or any(value.size == scores for value in graph.outputs):
            return [*first, last]
    return first


def _weights(node: Node) -> Array | None:
    (x, w), is_conv = node.inputs, node.op.name == "conv"
    if w.data is None or x.data is not None or w.dtype is not FLOAT32 or 0 in x.shape + w.shape:
        return None
    if node.attributes["groups"] != 1 if is_conv else w.rank != 2:
        return None
    weights = (w.data if is_conv else w.data.T).astype(np.float64)
    return weights if weights[0].size <= MOST_TERMS and np.isfinite(weights).all() else None


def _extend(layer: FloatLayer, users: Mapping[Value, list[Node]], taken: set[Node]) -> None:
    while len(readers := users.get(layer.result, [])) == 1 and (node := readers[0]) not in taken:
        others = [value for value in node.inputs if value is not layer.result]
        if len(others) != 1 or len(node.outputs) != 1 or node.outputs[0].type != layer.result.type:
            return
        if not _absorbs(layer, node.op.name, others[0]):
            return
        layer.nodes.append(node)
        taken.add(node)


def _absorbs(layer: FloatLayer, op: str, other: Value) -> bool:
    if op in ("min", "max") and (bound := scalar_of(other)) is not None and math.isfinite(bound):
        is_in_order = op not in layer.bounds and "min" not in layer.bounds
        layer.bounds |= {op: bound} if is_in_order else {}
        return is_in_order
    if op != "add" or layer.bounds:
        return False
    if other.data is None:
        is_free = layer.residual is None and other.shape == layer.result.shape
        layer.residual = other if is_free else layer.residual
        return is_free
    aligned = (1,) * (layer.result.rank - other.rank) + other.shape
    is_bias = aligned[layer.channel_axis] == other.size and bool(np.isfinite(other.data).all())
    layer.bias = layer.bias + other.data.reshape(-1) if is_bias else layer.bias
    return is_bias
