"""Rounds the operands of a 16-bit model's products to 16 bits, as the model's own types have them.

The kernel that computes such a value then stores it in 16 bits, and each of its readers widens it.
The weights of attention are left to the kernel that makes and uses them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set

import numpy as np

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tensorkiln.graph.encoding import constants_behind, decoded
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, operators
from tensorkiln.graph.pattern import anything, constant, op, result_of
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_MOVERS = ("reshape", "transpose", "slice", "broadcast")
_MOST_STEPS_AFTER_SOFTMAX = 4
_WIDENING = {"by": "cast", "to": FLOAT32}


def half_operands(graph: Graph, wide: Set[str]) -> Graph:
    """Leaves out products with a source in `wide`, such as that of positions and frequencies."""
    types = Counter(
        weights.dtype
        for product in _products(graph)
        for weights in constants_behind(product.inputs[1:]) or ()
        if weights.dtype in (FLOAT16, BFLOAT16)
    )
    if not types:
        return graph

    def scale_afterwards(b: Rewriting, result: Value, x: Value, y: Value) -> Value | None:
        return _scaled_afterwards(b, result, x, y) if wide.isdisjoint(b.sources) else None

    graph = rewrite(graph, [Rule(op("matmul", anything("x"), anything("y")), scale_afterwards)])
    products = [node for node in _products(graph) if wide.isdisjoint(node.sources)]
    return _rounded(graph, products, types.most_common(1)[0][0])


def _products(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.op.name in ("matmul", "conv") and node.outputs[0].dtype is FLOAT32:
            yield node
        for subgraph in node.subgraphs:
            yield from _products(subgraph)


def _scaled_afterwards(b: Rewriting, result: Value, x: Value, y: Value) -> Value | None:
    """Moves a factor from the queries or the keys to the scores, so that they need no kernel."""
    if constants_behind([y]) is not None:
        return None
    for operand in (x, y):
        if (node := operand.producer("mul", "div")) and not b.is_shared(operand):
            plain, factor = node.inputs
            if factor.size == 1 and factor.rank <= result.rank and plain.shape == operand.shape:
                operands = (plain if each is operand else each for each in (x, y))
                return b.apply(node.op, b.apply("matmul", *operands), factor)
    return None


def _source(value: Value) -> Node | None:
    """Returns the node whose result an operand only moves, if that is to be rounded."""
    if constants_behind([value]) is not None or _follows_softmax(value, _MOST_STEPS_AFTER_SOFTMAX):
        return None
    while node := value.producer(*_MOVERS):
        value = node.inputs[0]
    node = value.node
    return node if node and node.op.kind is not Kind.HOST and len(node.outputs) == 1 else None


def _follows_softmax(value: Value, steps: int) -> bool:
    if not (node := value.node):
        return False
    is_step = steps > 0 and node.op.kind is Kind.ELEMENTWISE
    return node.op.name == "softmax" or (
        is_step and any(_follows_softmax(x, steps - 1) for x in node.inputs)
    )


def _rounded(graph: Graph, products: list[Node], dtype: DType) -> Graph:
    waiting = {_source(x) for product in products for x in product.inputs}

    layers = set(products)

    def narrow_weights(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
        """Undoes the folding that widens a small layer's weights."""
        assert result.node
        if b.original not in layers or w.size == 1:
            return None
        stored = b.apply("cast", w, to=dtype)
        if not np.array_equal(decoded(stored).astype(w.dtype.numpy), decoded(w)):
            return None
        (wide,) = b.add(operators()["decode"], [stored], _WIDENING, [w.type]).outputs
        return b.apply(result.node.op, x, wide, **result.node.attributes)

    def round_once(b: Rewriting, result: Value) -> Value | None:
        if b.original not in waiting:
            return None
        waiting.remove(b.original)
        cast = result.producer("cast")
        is_widened = cast and cast.inputs[0].dtype is dtype
        narrow = cast.inputs[0] if cast and is_widened else b.apply("cast", result, to=dtype)
        return b.apply("decode", narrow, **_WIDENING)

    small = Rule(op("matmul conv", anything("x"), constant("w")), narrow_weights)
    return rewrite(graph, [small, Rule(result_of(*operators()), round_once)])
