"""Has a language model compute its logits for the last position only.

A slice of the last row goes on the output, and moves up for as long as nothing else reads the other
rows. In a transformer it passes the head and the last feed-forward block, and stops at attention.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, at_least
from tensorkiln.ir.index import replaced
from tensorkiln.passes.rewrite import Rewriting

_ROWS = -2
"""The axis of positions. Counted from the end, it is the same in all operands of a broadcast."""

_Sliced: TypeAlias = tuple[bool, ...]
"""For each operand of a node, whether its last row is enough."""


def last_logits(graph: Graph, name: str) -> Graph:
    """Cuts the output `name` down to its last row, in float32."""
    position = graph.output_names.index(name)
    b = _RowSlicing(_row_wise_nodes(graph, position))
    outputs = list(b.rebuild(graph).outputs)
    logits = b.last_row(outputs[position])
    # NumPy's float16 takes many times as long to choose a token from.
    outputs[position] = logits if logits.dtype == FLOAT32 else b.apply("cast", logits, to=FLOAT32)
    return b.finish(outputs, graph.output_names)


def _row_wise_nodes(graph: Graph, position: int) -> dict[Node, _Sliced]:
    """Finds the nodes that can compute their last row alone, and whose other rows nobody reads."""
    in_part = {graph.outputs[position]}
    in_full = {x for number, x in enumerate(graph.outputs) if number != position}
    found = {}
    for node in reversed(graph.nodes):
        sliced = (False,) * len(node.inputs)
        if len(node.outputs) == 1 and node.outputs[0] in in_part and node.outputs[0] not in in_full:
            sliced = _operands_to_slice(node) or sliced
        if any(sliced):
            found[node] = sliced
        for x, is_sliced in zip(node.inputs, sliced, strict=True):
            (in_part if is_sliced else in_full).add(x)
    return found


def _operands_to_slice(node: Node) -> _Sliced | None:
    (result,) = node.outputs
    if not _has_rows(result):
        return None
    if node.op.kind is Kind.ELEMENTWISE:
        return tuple(map(_has_rows, node.inputs))
    if node.op.name == "matmul":
        return True, False
    if node.op.name in ("reduce", "softmax"):
        return (result.rank + _ROWS not in node.attributes["axes"],)
    if node.op.name == "reshape":
        return (node.inputs[0].shape[_ROWS:] == result.shape[_ROWS:],)
    return None


def _has_rows(x: Value) -> bool:
    return x.rank >= 2 and x.shape[_ROWS] != 1


class _RowSlicing(Rewriting):
    """Rebuilds a graph with the last row in place of some operands."""

    def __init__(self, sliced: Mapping[Node, _Sliced]) -> None:
        super().__init__(())
        self._sliced = sliced

    def last_row(self, x: Value) -> Value:
        if not _has_rows(x):
            return x
        axis, rows = x.rank + _ROWS, x.shape[_ROWS]
        self.require(at_least(rows, 1, "there is no token to give the logits of"))
        starts, shape = replaced((0,) * x.rank, axis, rows - 1), replaced(x.shape, axis, 1)
        return self.apply("slice", x, starts=starts, steps=(1,) * x.rank, shape=shape)

    def _copy(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if node in self._sliced:
            pairs = zip(inputs, self._sliced[node], strict=True)
            inputs = [self.last_row(x) if is_sliced else x for x, is_sliced in pairs]
            if node.op.name == "reshape":
                shape = node.outputs[0].shape
                node = replace(node, attributes={"shape": replaced(shape, len(shape) + _ROWS, 1)})
        return super()._copy(node, list(inputs))
