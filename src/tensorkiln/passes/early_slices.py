"""Moves a slice of rows up through the nodes whose other rows nothing reads.

A classifier that takes a transformer's first token then runs the last feed-forward block on that
token alone. The slice stops at attention.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, at_least
from tensorkiln.ir.index import Index, minimum, replaced
from tensorkiln.passes.rewrite import Rewriting

_ROWS = -2
"""The axis of positions. Counted from the end, it is the same in all operands of a broadcast."""
_TAKERS = ("slice", "gather")


class RowRange(NamedTuple):
    first: Index
    length: int


class _Narrowed(NamedTuple):
    rows: RowRange
    operands: tuple[bool, ...]
    """For each, whether those rows of it are enough."""


def early_slices(graph: Graph) -> Graph:
    narrowed = _row_wise_nodes(graph)
    return _RowSlicing(narrowed).rebuild(graph) if narrowed else graph


def has_rows(x: Value) -> bool:
    return x.rank >= 2 and x.shape[_ROWS] != 1


def slice_rows(b: Rewriting, x: Value, rows: RowRange) -> Value:
    axis = x.rank + _ROWS
    spare = minimum(rows.first, x.shape[axis] - rows.first - rows.length)
    b.require(at_least(spare, 0, "a position is out of range for an axis of size ", x.shape[axis]))
    starts, shape = replaced((0,) * x.rank, axis, rows.first), replaced(x.shape, axis, rows.length)
    return b.apply("slice", x, starts=starts, steps=(1,) * x.rank, shape=shape)


def _rows_taken(node: Node) -> RowRange | None:
    """Returns what a node takes of its first operand, if that is a few whole rows."""
    if node.op.name not in _TAKERS or not has_rows(x := node.inputs[0]):
        return None
    axis = x.rank + _ROWS
    if node.op.name == "gather":
        position = node.inputs[1].data
        # On a fixed axis, such a gather has become a slice unless it is bound to fail.
        is_open = node.attributes["axis"] == axis and not isinstance(x.shape[axis], int)
        if not is_open or position is None or position.size != 1:
            return None
        return RowRange(position.item() + (position.item() < 0) * x.shape[axis], 1)
    starts, shape = node.attributes["starts"], node.outputs[0].shape
    is_whole = replaced(shape, axis, 0) == replaced(x.shape, axis, 0)
    is_plain = set(replaced(starts, axis, 0)) == {0} and set(node.attributes["steps"]) == {1}
    length, first = shape[axis], starts[axis]
    # A start that is worked out later than a node cannot be used by it.
    is_known = isinstance(first, int) or isinstance(x.shape[axis] - first, int)
    if is_whole and is_plain and is_known and isinstance(length, int) and length:
        return RowRange(first, length)
    return None


def _row_wise_nodes(graph: Graph) -> dict[Node, _Narrowed]:
    """Finds the nodes that can compute some rows alone, and whose other rows nobody reads."""
    wanted: dict[Value, set[RowRange | None]] = {x: {None} for x in graph.outputs}
    found = {}
    for node in reversed(graph.nodes):
        rows, sliced = _rows_taken(node), (True,) * len(node.inputs)
        ranges = wanted.get(node.outputs[0], set()) if len(node.outputs) == 1 else set()
        if not rows and len(ranges) == 1 and (own := next(iter(ranges))):
            sliced = _operands_to_slice(node)
            if any(sliced):
                rows, found[node] = own, _Narrowed(own, sliced)
        for position, x in enumerate(node.inputs):
            wanted.setdefault(x, set()).add(rows if rows and sliced[position] else None)
    return found


def _operands_to_slice(node: Node) -> tuple[bool, ...]:
    (result,) = node.outputs
    if node.op.kind is Kind.ELEMENTWISE:
        return tuple(map(has_rows, node.inputs))
    if node.op.name == "matmul":
        return True, False
    if node.op.name in ("reduce", "softmax"):
        return (result.rank + _ROWS not in node.attributes["axes"],)
    if node.op.name == "reshape":
        return (node.inputs[0].shape[_ROWS:] == result.shape[_ROWS:],)
    return ()


class _RowSlicing(Rewriting):
    """Rebuilds a graph in which some nodes compute only the rows that are read."""

    def __init__(self, narrowed: Mapping[Node, _Narrowed]) -> None:
        super().__init__(())
        self._narrowed = narrowed

    def _copy(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if node.op.name in _TAKERS and node.inputs[0].node in self._narrowed:
            taken, shape = inputs[0], node.outputs[0].shape
            return (taken if taken.shape == shape else self.apply("reshape", taken, shape=shape),)
        if node in self._narrowed:
            rows, sliced = self._narrowed[node]
            inputs = [
                slice_rows(self, x, rows) if is_sliced and old.node not in self._narrowed else x
                for old, x, is_sliced in zip(node.inputs, inputs, sliced, strict=True)
            ]
            if node.op.name == "reshape":
                shape = node.outputs[0].shape
                shape = replaced(shape, len(shape) + _ROWS, rows.length)
                node = replace(node, attributes={"shape": shape})
        return super()._copy(node, list(inputs))
