"""Moves the views between an anchor operator and its elementwise readers to after those readers.

They then join its epilogue, where they would have been a kernel of their own. No result changes.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, operators
from tensorkiln.graph.pattern import result_of
from tensorkiln.ir.scalar_ops import SCALAR_OPS
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_VIEWS = ("reshape", "transpose")
_LONGEST_RUN = 12
"""A longer run of nodes would not fit in one epilogue with those before the views."""


def late_views(graph: Graph) -> Graph:
    waiting = dict(_Search(graph).movable())
    if not waiting:
        return graph

    def move(b: Rewriting, result: Value) -> Value | None:
        if not b.original or not result.node or (views := waiting.pop(b.original, None)) is None:
            return None
        operands = [_undone(b, x, views) for x in result.node.inputs]
        moved = b.apply(result.node.op, *operands, **result.node.attributes)
        for view in views:
            moved = b.apply(view.op, moved, **view.attributes)
        return moved

    names = [name for name, each in operators().items() if each.kind is Kind.ELEMENTWISE]
    return rewrite(graph, [Rule(result_of(*names), move)])


def _undone(b: Rewriting, x: Value, views: Sequence[Node]) -> Value:
    """Returns the value of which `x` is, or broadcasts to, the result of these views."""
    if x.size == 1:
        return b.apply("reshape", x, shape=()) if x.rank else x
    for view in reversed(views):
        source, same = view.inputs[0], x.producer(view.op.name)
        if same and same.attributes == view.attributes and same.inputs[0].shape == source.shape:
            x = same.inputs[0]
        elif view.op.name == "reshape":
            x = b.apply("reshape", x, shape=source.shape)
        else:
            order = view.attributes["order"]
            if x.rank < source.rank:
                x = b.apply("reshape", x, shape=(1,) * (source.rank - x.rank) + x.shape)
            x = b.apply("transpose", x, order=tuple(map(order.index, range(source.rank))))
    return x


def _is_cheap_to_undo(x: Value, views: Sequence[Node]) -> bool:
    """Says whether an epilogue could read an operand through the views' inverse, by vectors."""
    if x.size == 1:
        return True
    only_transposes = all(view.op.name == "transpose" for view in views)
    if x.shape != views[-1].outputs[0].shape:
        return only_transposes and x.data is not None
    if not only_transposes:
        return False
    axis = x.rank - 1
    for view in views:
        axis = view.attributes["order"].index(axis)
    # An image's channels are its second axis, but lie side by side.
    return axis == x.rank - 1 or (axis == 1 and x.rank > 3)


def _is_worth_moving(node: Node, inside: set[Value]) -> bool:
    """Says whether a node is too much work to do as the next kernel loads its operand."""
    others = (x for x in node.inputs if x not in inside and x.data is None)
    is_function = node.op.name in SCALAR_OPS and SCALAR_OPS[node.op.name].costly
    return (is_function and node.op.name != "div") or any(
        x.shape == node.outputs[0].shape for x in others
    )


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._results = graph, set(graph.outputs)
        self._users: Mapping[Value, list[Node]] = graph.users()
        self._position = {node: position for position, node in enumerate(graph.nodes)}

    def movable(self) -> Iterator[tuple[Node, Sequence[Node]]]:
        """Yields each elementwise node that should move, and the views that it should precede."""
        taken = set[Node]()
        for node in self._graph.nodes:
            for subgraph in node.subgraphs:
                yield from _Search(subgraph).movable()
            if node.op.kind is Kind.ANCHOR and len(node.outputs) == 1:
                views = self._views_after([node, *self._run_after(node, ())][-1])
                run = self._run_after(views[-1], views) if views else []
                inside = {each.outputs[0] for each in views + run}
                if taken.isdisjoint(run) and any(_is_worth_moving(x, inside) for x in run):
                    taken.update(run)
                    yield from ((each, views) for each in run)

    def _views_after(self, node: Node) -> list[Node]:
        views = []
        while node.outputs[0] not in self._results:
            users = self._users.get(node.outputs[0], [])
            if len(users) != 1 or users[0].op.name not in _VIEWS:
                break
            views.append(node := users[0])
        return views

    def _run_after(self, first: Node, views: Sequence[Node]) -> list[Node]:
        """Returns the most elementwise nodes after `first` of which others read only the last."""
        run, closed, value = list[Node](), 0, first.outputs[0]
        inside, waiting = {value}, list[int]()
        while value not in self._results and len(run) < _LONGEST_RUN:
            for user in self._users.get(value, ()):
                if self._position[user] not in waiting:
                    heapq.heappush(waiting, self._position[user])
            if not waiting:
                break
            node = self._graph.nodes[heapq.heappop(waiting)]
            if node.op.kind is not Kind.ELEMENTWISE or node.outputs[0].shape != value.shape:
                break
            if views and not all(x in inside or _is_cheap_to_undo(x, views) for x in node.inputs):
                break
            run.append(node)
            inside.add(value := node.outputs[0])
            closed = closed if waiting else len(run)
        return run[:closed]
