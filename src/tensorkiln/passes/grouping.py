"""Decides which nodes share a kernel.

Only a group's last node is read from outside it, so a kernel can run where that node did, and no
cycle can form.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.scalar_ops import SCALAR_OPS

_MOST_WEIGHT = 64
"""Caps a group, which keeps compile time linear in the graph."""
_COSTLY_WEIGHT = 3


@dataclass(eq=False)
class Group:
    last: Node
    nodes: set[Node] = field(default_factory=set)
    weight: int = 0
    is_heavy: bool = False
    feeding: set[Node] = field(default_factory=set)
    """The nodes that compute the operands of a heavy one, which its schedule stages."""
    repeated: set[Node] = field(default_factory=set)
    """The nodes that would be evaluated more than once for each of their elements."""

    def add(self, node: Node) -> None:
        self.nodes.add(node)
        self.weight += _weight(node)


def _is_costly(node: Node) -> bool:
    return node.op.name in SCALAR_OPS and SCALAR_OPS[node.op.name].costly


def _weight(node: Node) -> int:
    return _COSTLY_WEIGHT if _is_costly(node) else max(1, len(node.inputs) // 2)


def _conv_kind(node: Node) -> str:
    """`p` for a pointwise convolution of an image, `d` for a depthwise one, and otherwise `-`."""
    if node.op.name != "conv" or node.inputs[1].data is None or node.inputs[1].rank != 4:
        return "-"
    shape, attributes = node.inputs[1].shape, node.attributes
    if shape[2:] == (1, 1) and attributes["groups"] == 1:
        is_dense = set(attributes["before"] + attributes["after"]) == {0}
        return "p" if is_dense and attributes["strides"] == (1, 1) else "-"
    return "d" if shape[:2] == (attributes["groups"], 1) else "-"


def group_nodes(graph: Graph, cache_bytes: int | None) -> list[Group]:
    """Every node but the host's is in a group. A view may be in several."""
    return _Grouping(graph, cache_bytes).groups()


class _Grouping:
    def __init__(self, graph: Graph, cache_bytes: int | None) -> None:
        self._graph, self._cache_bytes = graph, cache_bytes
        self._users = graph.users()
        self._results = set(graph.outputs)
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._groups_of: dict[Node, list[Group]] = {}
        self._groups: list[Group] = []
        self._after_work: set[Node] = set()
        """Nodes that are best left to the kernel that some work before them needs anyway."""

    def groups(self) -> list[Group]:
        # Heavy operators choose first: an epilogue in registers is worth more than a prologue.
        for node in self._graph.nodes:
            if node.op.kind is Kind.HEAVY and node not in self._groups_of:
                members = self._with_epilogue(node)
                self._start(members + self._attention_after(members) + self._bands_after(members))
        for node in self._graph.nodes:
            if node not in self._groups_of and node.op.kind is not Kind.INJECTIVE:
                is_work = node.op.kind is Kind.REDUCTION or _is_costly(node)
                if is_work or any(value.node in self._after_work for value in node.inputs):
                    self._after_work.add(node)
        for node in reversed(self._graph.nodes):
            if node.op.kind is not Kind.HOST and node not in self._groups_of:
                self._join_readers(node)
        return self._groups

    def _start(self, members: list[Node]) -> None:
        group = Group(members[-1], is_heavy=members[0].op.kind is Kind.HEAVY)
        self._groups.append(group)
        for member in members:
            group.add(member)
            self._groups_of[member] = [group]

    def _with_epilogue(self, anchor: Node) -> list[Node]:
        """The anchor, and the most elementwise nodes after it that leave one value to store."""
        members, closed = [anchor], 1
        waiting: list[int] = []
        weight = 0
        while members[-1].outputs[0] not in self._results and len(anchor.outputs) == 1:
            for user in self._users.get(members[-1].outputs[0], ()):
                if self._position[user] not in waiting:
                    heapq.heappush(waiting, self._position[user])
            if not waiting:
                break
            node = self._graph.nodes[heapq.heappop(waiting)]
            weight += _weight(node)
            if node.op.kind is not Kind.ELEMENTWISE or node in self._groups_of:
                break
            if node.outputs[0].shape != anchor.outputs[0].shape or weight > _MOST_WEIGHT // 2:
                break
            members.append(node)
            closed = closed if waiting else len(members)
        return members[:closed]

    def _only_user(self, value: Value, op: str) -> Node | None:
        users = self._users.get(value, [])
        if len(users) != 1 or value in self._results or users[0] in self._groups_of:
            return None
        return users[0] if users[0].op.name == op and users[0].inputs.count(value) == 1 else None

    def _attention_after(self, scores: list[Node]) -> list[Node]:
        """A softmax over the rows of a product, and the product that it is the left side of.

        Whatever scales or masks the rows is already an epilogue, however it was spelled.
        """
        logits = scores[-1].outputs[0]
        softmax = self._only_user(logits, "softmax")
        if scores[0].op.name != "matmul" or not softmax or not logits.dtype.is_float:
            return []
        weights = self._with_epilogue(softmax)
        mixing = self._only_user(weights[-1].outputs[0], "matmul")
        if softmax.attributes["axes"] != (logits.rank - 1,) or not mixing:
            return []
        if (
            mixing.inputs[0].node is not weights[-1]
            or mixing.outputs[0].shape[:-1] != logits.shape[:-1]
        ):
            return []
        if mixing.outputs[0].dtype is not scores[0].outputs[0].dtype:
            return []
        return weights + self._with_epilogue(mixing)

    def _bands_after(self, first: list[Node]) -> list[Node]:
        """The rest of a depthwise convolution and its 1x1 neighbours, where what passes between
        them would not stay in the cache."""
        members, chain = list(first), _conv_kind(first[0])
        while self._cache_bytes is not None:
            value = members[-1].outputs[0]
            following, size = self._only_user(value, "conv"), value.type.bytes
            if not following or not isinstance(size, int) or size < self._cache_bytes:
                break
            chain += _conv_kind(following)
            if chain not in ("pd", "dp", "pdp") or following.inputs[0] is not value:
                break
            members += self._with_epilogue(following)
        return members[len(first) :]

    def _join_readers(self, node: Node) -> None:
        users = [user for value in node.outputs for user in self._users.get(value, ())]
        groups = list(dict.fromkeys(g for user in users for g in self._groups_of.get(user, ())))
        is_private = self._results.isdisjoint(node.outputs) and all(
            user in self._groups_of for user in users
        )
        fits = len(groups) == 1 or (groups and node.op.kind is Kind.VIEW)
        if is_private and fits and all(self._admits(group, node, users) for group in groups):
            self._groups_of[node] = groups
            for group in groups:
                group.add(node)
        else:
            self._start([node])

    def _admits(self, group: Group, node: Node, users: list[Node]) -> bool:
        kind = node.op.kind
        if Kind.OPAQUE in (kind, group.last.op.kind) or group.weight + _weight(node) > _MOST_WEIGHT:
            return False
        if not group.is_heavy:
            return True
        inside = [user for user in users if user in group.nodes]
        if any(user.op.kind is Kind.HEAVY or user in group.feeding for user in inside):
            group.feeding.add(node)
            return kind is Kind.VIEW or (kind is Kind.ELEMENTWISE and node not in self._after_work)
        size = node.outputs[0].size
        if any(user in group.repeated or user.outputs[0].size != size for user in inside):
            group.repeated.add(node)
            return kind is Kind.VIEW
        return kind in (Kind.VIEW, Kind.ELEMENTWISE)
