"""Replaces each group of nodes with one kernel node. Afterwards only host nodes remain."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value, lead_of
from tensorkiln.graph.operator import Kind, operators
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.graph.place import Place
from tensorkiln.graph.workload import Workload
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.grouping import Patterns, group_nodes


def fuse(graph: Graph, patterns: Patterns) -> Graph:
    """Forms the kernels of a placed graph. Those that it has already stay as they are."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    groups = {
        group.last: sorted(group.nodes, key=position.__getitem__)
        for group in group_nodes(graph, patterns)
    }
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for node in graph.nodes:
        if node.op is KERNEL:
            op, attributes, operands = node.op, node.attributes, list(node.inputs)
            subgraphs, b.sources = list(node.subgraphs), node.sources
        elif node.op.kind is Kind.HOST:
            op, attributes, operands = node.op, node.attributes, list(node.inputs)
            subgraphs = [fuse(each, patterns) for each in node.subgraphs]
            b.sources = node.sources
        elif node in groups:
            body, operands = outline(groups[node], node.outputs)
            op, attributes, subgraphs = KERNEL, {}, [body]
            b.sources = tuple(dict.fromkeys(s for member in groups[node] for s in member.sources))
        else:
            continue
        inputs, types = [new.get(x, x) for x in operands], [value.type for value in node.outputs]
        fused = b.add(
            op, inputs, attributes, types, subgraphs, lead_of(groups.get(node, [node])).place
        )
        new.update(zip(node.outputs, fused.outputs, strict=True))
    return b.finish([new[value] for value in graph.outputs], graph.output_names)


def outline(
    members: Sequence[Node],
    results: Sequence[Value],
    place_of: Callable[[Node], Place] = lambda node: node.place,
) -> tuple[Graph, list[Value]]:
    """Returns the group as a graph, and the values that its inputs stand for.

    Scalars become code.
    """
    b = Builder()
    inner: dict[Value, Value] = {}
    operands = []
    for member in members:
        b.sources = member.sources
        for position, value in enumerate(member.inputs):
            if value in inner:
                continue
            is_multiplied = member.op.kind is Kind.ANCHOR and position < 2
            if (scalar := scalar_of(value)) is not None and not is_multiplied:
                attributes = {"value": scalar, "shape": value.shape, "dtype": value.dtype}
                (inner[value],) = b.add(operators()["full"], (), attributes, [value.type]).outputs
            else:
                inner[value] = b.input(None, value.type)
                operands.append(value)
        inputs, types = [inner[x] for x in member.inputs], [x.type for x in member.outputs]
        copied = b.add(member.op, inputs, member.attributes, types, place=place_of(member))
        inner.update(zip(member.outputs, copied.outputs, strict=True))
    return b.finish([inner[value] for value in results]), operands


def workload_of(members: Sequence[Node]) -> Workload:
    """Returns the workload that these nodes would have as one kernel."""
    body, operands = outline(members, members[-1].outputs)
    return Workload.of(Node(KERNEL, tuple(operands), subgraphs=(body,)))[0]
