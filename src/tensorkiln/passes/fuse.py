"""Replaces each group of nodes with one kernel node. Afterwards only host nodes remain."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import OPERATORS, Kind
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.grouping import group_nodes


def fuse(
    graph: Graph,
    cache_bytes: int | None = None,
    attributes_of: Callable[[Sequence[Node]], Mapping[str, Any]] = lambda members: {},
) -> Graph:
    """Convolutions share a kernel only if a tensor between them has `cache_bytes` or more."""
    graph = _with_own_results(graph)
    position = {node: number for number, node in enumerate(graph.nodes)}
    groups = {
        group.last: sorted(group.nodes, key=position.__getitem__)
        for group in group_nodes(graph, cache_bytes)
    }
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for node in graph.nodes:
        if node.op is KERNEL:
            op, attributes, operands = node.op, node.attributes, list(node.inputs)
            subgraphs, b.sources = list(node.subgraphs), node.sources
        elif node.op.kind is Kind.HOST:
            op, attributes, operands = node.op, node.attributes, list(node.inputs)
            subgraphs = [fuse(each, cache_bytes, attributes_of) for each in node.subgraphs]
            b.sources = node.sources
        elif node in groups:
            body, operands = outline(groups[node], node.outputs)
            op, attributes, subgraphs = KERNEL, attributes_of(groups[node]), [body]
            b.sources = tuple(dict.fromkeys(s for member in groups[node] for s in member.sources))
        else:
            continue
        inputs, types = [new.get(x, x) for x in operands], [value.type for value in node.outputs]
        fused = b.add(op, inputs, attributes, types, subgraphs)
        new.update(zip(node.outputs, fused.outputs, strict=True))
    return b.finish([new[value] for value in graph.outputs], graph.output_names)


def _with_own_results(graph: Graph) -> Graph:
    """Copies each result that no kernel would write, or that is returned twice."""
    nodes, outputs, seen = list(graph.nodes), [], set()
    for value in graph.outputs:
        is_computed = value.node and (
            value.node.op.kind is not Kind.HOST or value.node.op is KERNEL
        )
        if value in seen or not is_computed:
            copy = Node(OPERATORS["copy"], (value,))
            copy.outputs = (value := Value(value.type, copy),)
            nodes.append(copy)
        seen.add(value)
        outputs.append(value)
    return Graph(graph.inputs, tuple(nodes), tuple(outputs), graph.output_names)


def outline(members: Sequence[Node], results: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The group as a graph, and the values that its inputs stand for. Scalars become code."""
    b = Builder()
    inner: dict[Value, Value] = {}
    operands = []
    for member in members:
        b.sources = member.sources
        for position, value in enumerate(member.inputs):
            if value in inner:
                continue
            is_multiplied = member.op.kind is Kind.HEAVY and position < 2
            if (scalar := scalar_of(value)) is not None and not is_multiplied:
                attributes = {"value": scalar, "shape": value.shape, "dtype": value.dtype}
                (inner[value],) = b.add(OPERATORS["full"], (), attributes, [value.type]).outputs
            else:
                inner[value] = b.input(None, value.type)
                operands.append(value)
        inputs, types = [inner[x] for x in member.inputs], [x.type for x in member.outputs]
        copied = b.add(member.op, inputs, member.attributes, types)
        inner.update(zip(member.outputs, copied.outputs, strict=True))
    return b.finish([inner[value] for value in results]), operands
