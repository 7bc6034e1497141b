"""Finds the inputs that index tables, so that made-up values for them can be valid."""

from __future__ import annotations

from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.operator import Kind


def index_limits(graph: Graph) -> dict[Value, int]:
    """Maps each value that is used as an index to the rows of the smallest table it indexes."""
    limits: dict[Value, int] = {}

    def limit(value: Value, rows: int) -> None:
        limits[value] = min(rows, limits.get(value, rows))

    for node in reversed(graph.nodes):
        if node.op.name == "gather":
            rows = node.inputs[0].shape[node.attributes["axis"]]
            if isinstance(rows, int) and rows:
                limit(node.inputs[1], rows)
        elif (node.op.kind is Kind.VIEW or node.op.name == "cast") and node.outputs[0] in limits:
            for value in node.inputs:
                limit(value, limits[node.outputs[0]])
    return limits
