"""Respells the products of a 16-bit model in the forms that a device's libraries have.

Such a product widens its factors with `decode`, and has a float32 result. A library reads and
writes 16 bits, and wants its bias in the type of its result.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, TensorType, Value
from tensorkiln.graph.operator import operators
from tensorkiln.offload.interface import Backend
from tensorkiln.offload.matching import claim_nodes


def with_narrow_operands(graph: Graph) -> Graph:
    """Stores the products' constants in 16 bits where that is exact. No result changes.

    Each reader also gets a widening of its own, because a match cannot take one that is shared. A
    product's comes last, so that a copy which a library needs of a view has 16 bits.
    """
    users = graph.users()
    narrow: dict[Node, DType] = {}
    for node in graph.nodes:
        if dtype := _factor_type(node):
            sums = _sums_after(node, users)
            # A convolution's result always has 16 bits, and a matrix product's only if it is cast.
            has_half_result = node.op.name == "conv" or _ends_in_16_bits(node, sums, users)
            narrow |= dict.fromkeys([node, *sums[:1]] if has_half_result else [node], dtype)

    def operand(b: Builder, reader: Node, value: Value) -> Value:
        source, views = _behind_views(value) if _is_product(reader) else (value, [])
        if half := _widened_from(source):
            for view in views:
                type = TensorType(half.dtype, view.outputs[0].shape)
                (half,) = b.add(view.op, [half], view.attributes, [type]).outputs
            return _widen(b, half)
        if reader in narrow and value.data is not None and value.size != 1:
            stored = value.data.astype(narrow[reader].numpy)
            if stored.astype(value.data.dtype).tobytes() == value.data.tobytes():
                return _widen(b, b.constant(stored))
        return value

    with np.errstate(over="ignore"):
        return _rebuilt(graph, with_narrow_operands, operand=operand)


def with_rounded_results(graph: Graph, backends: Mapping[str, Backend]) -> Graph:
    """Rounds a product's result to the model's type, where only that lets a library take it."""
    users, taken = graph.users(), claim_nodes(graph, backends).of
    ends = {
        (_sums_after(node, users)[:1] if _has_bias(node, users) else [node])[0]: dtype
        for node in graph.nodes
        if node not in taken and (dtype := _factor_type(node))
    }
    casts: dict[Node, Node] = {}

    def rounded(wanted: Container[Node], inner: Callable[[Graph], Graph]) -> Graph:
        def result(b: Builder, node: Node, value: Value) -> Value:
            if node not in wanted:
                return value
            type = TensorType(ends[node], value.shape)
            casts[node] = b.add(operators()["cast"], [value], {"to": type.dtype}, [type])
            return _widen(b, casts[node].outputs[0])

        return _rebuilt(graph, inner, result=result)

    gained = claim_nodes(rounded(ends, lambda each: each), backends).of if ends else {}
    useful = {node for node in ends if casts[node] in gained}
    return rounded(useful, lambda each: with_rounded_results(each, backends))


def _widened_from(value: Value) -> Value | None:
    node = value.producer("decode")
    if not node or node.attributes["by"] != "cast" or value.dtype is not FLOAT32:
        return None
    return node.inputs[0] if node.inputs[0].dtype.name in ("float16", "bfloat16") else None


def _widen(b: Builder, value: Value) -> Value:
    attributes, type = {"by": "cast", "to": FLOAT32}, TensorType(FLOAT32, value.shape)
    return b.add(operators()["decode"], [value], attributes, [type]).outputs[0]


def _factor_type(node: Node) -> DType | None:
    """Returns the 16-bit type that a product widens a computed factor from, if it does."""
    factors = (_widened_from(_behind_views(x)[0]) for x in node.inputs if _is_product(node))
    return next((x.dtype for x in factors if x and x.data is None), None)


def _is_product(node: Node) -> bool:
    return node.op.name in ("conv", "matmul")


def _behind_views(value: Value) -> tuple[Value, list[Node]]:
    """Returns the value that views only move to give this one, and those views in order."""
    views: list[Node] = []
    while view := value.producer("reshape", "transpose", "slice", "broadcast"):
        views.insert(0, view)
        value = view.inputs[0]
    return value, views


def _only_reader(node: Node, users: Mapping[Value, list[Node]], operator: str) -> Node | None:
    readers = users.get(node.outputs[0], [])
    return readers[0] if len(readers) == 1 and readers[0].op.name == operator else None


def _sums_after(node: Node, users: Mapping[Value, list[Node]]) -> list[Node]:
    following = _only_reader(node, users, "add")
    return [following, *_sums_after(following, users)] if following else []


def _ends_in_16_bits(product: Node, sums: list[Node], users: Mapping[Value, list[Node]]) -> bool:
    """Says whether these sums add only constants and 16-bit values to a product, and are cast."""
    addends = (x for node in sums for x in node.inputs if x.node not in (product, *sums))
    is_cast = _only_reader((product, *sums)[-1], users, "cast") is not None
    return is_cast and all(x.data is not None or _widened_from(x) for x in addends)


def _has_bias(node: Node, users: Mapping[Value, list[Node]]) -> bool:
    """Says whether the only reader of a product adds a 16-bit constant for each channel."""
    shape, following = node.outputs[0].shape, _only_reader(node, users, "add")
    stored = map(_widened_from, following.inputs if following else ())
    return any(x and x.data is not None and x.size == shape[1] for x in stored)


def _rebuilt(
    graph: Graph,
    inner: Callable[[Graph], Graph],
    operand: Callable[[Builder, Node, Value], Value] = lambda b, node, value: value,
    result: Callable[[Builder, Node, Value], Value] = lambda b, node, value: value,
) -> Graph:
    """Copies a graph through these functions, with none of the folding that would undo them."""
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for node in graph.nodes:
        b.sources = node.sources
        inputs = [operand(b, node, new.get(x, x)) for x in node.inputs]
        types, subgraphs = [x.type for x in node.outputs], list(map(inner, node.subgraphs))
        made = b.add(node.op, inputs, node.attributes, types, subgraphs).outputs
        new.update((old, result(b, node, x)) for old, x in zip(node.outputs, made, strict=True))
    return b.finish([new.get(x, x) for x in graph.outputs], graph.output_names)
