"""Computes keys for a fused graph and its nodes, which ignore names, order and weight values."""

from __future__ import annotations

import hashlib

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ops.host import KERNEL


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _own_key(node: Node) -> str:
    if node.op is not KERNEL:
        return node.op.name
    return Workload.of(node)[0].key + " on the host" * bool(node.place.reason)


def structural_keys(graph: Graph) -> tuple[str, dict[Node, str]]:
    """Returns the graph's key, and each kernel's, which covers all that is before and after it."""
    own = {node: _own_key(node) for node in graph.nodes}
    before: dict[Value, str] = {}
    for node in graph.nodes:
        operands = [before.get(value, value.data is None) for value in node.inputs]
        before |= {x: _digest(own[node], operands, n) for n, x in enumerate(node.outputs)}

    after: dict[Value, list[str]] = {value: ["result"] for value in graph.outputs}
    keys = {}
    for node in reversed(graph.nodes):
        uses = [(before[value], sorted(after.get(value, ()))) for value in node.outputs]
        key = _digest(own[node], uses)
        for position, value in enumerate(node.inputs):
            after.setdefault(value, []).append(f"{key}.{position}")
        if node.op is KERNEL:
            keys[node] = key
    return _digest(sorted(keys.values())), keys
