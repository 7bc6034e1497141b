"""Decides which nodes share a kernel.

Only a group's last node is read from outside it, so a kernel can run where that node did, and no
cycle can form. The nodes of a group have one site.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.graph.chain import Chain
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.place import Site
from tensorkiln.ir.scalar_ops import SCALAR_OPS

Patterns: TypeAlias = Mapping[Site, Sequence[Chain]]
"""For each site, the chains that its algorithms can compute in one kernel, best first."""

_MOST_WEIGHT = 64
"""Caps a group, which keeps compile time linear in the graph."""
_COSTLY_WEIGHT = 3


@dataclass(eq=False)
class Group:
    last: Node
    nodes: set[Node] = field(default_factory=set)
    weight: int = 0
    has_anchor: bool = False
    feeding: set[Node] = field(default_factory=set)
    """The nodes that compute the operands of an anchor, which its schedule stages."""
    repeated: set[Node] = field(default_factory=set)
    """The nodes that would be evaluated more than once for each of their elements."""

    def add(self, node: Node) -> None:
        self.nodes.add(node)
        self.weight += _weight(node)


def _is_costly(node: Node) -> bool:
    return node.op.name in SCALAR_OPS and SCALAR_OPS[node.op.name].costly


def _weight(node: Node) -> int:
    return _COSTLY_WEIGHT if _is_costly(node) else max(1, len(node.inputs) // 2)


def group_nodes(graph: Graph, patterns: Patterns) -> list[Group]:
    """Puts every node but the host's in a group. A view may be in several."""
    return _Grouping(graph, patterns).groups()


class _Grouping:
    def __init__(self, graph: Graph, patterns: Patterns) -> None:
        self._graph, self._patterns = graph, patterns
        self._users = graph.users()
        self._results = set(graph.outputs)
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._groups_of: dict[Node, list[Group]] = {}
        self._groups: list[Group] = []
        self._after_work: set[Node] = set()
        """Nodes that are best left to the kernel that some work before them needs anyway."""
        self._reduced: set[Node] = set()
        """Reductions, and the nodes that merge several of these."""

    def groups(self) -> list[Group]:
        # Anchor operators choose first: an epilogue in registers is worth more than a prologue.
        for node in self._graph.nodes:
            if node.op.kind is Kind.ANCHOR and node not in self._groups_of:
                self._start(self._with_chain(node))
        for node in self._graph.nodes:
            if node not in self._groups_of and node.op.kind is not Kind.INJECTIVE:
                is_work = node.op.kind is Kind.REDUCTION or _is_costly(node)
                if is_work or any(value.node in self._after_work for value in node.inputs):
                    self._after_work.add(node)
                if node.op.kind is Kind.REDUCTION or (
                    node.outputs and self._joins_reductions(node)
                ):
                    self._reduced.add(node)
        for node in reversed(self._graph.nodes):
            if node.op.kind is not Kind.HOST and node not in self._groups_of:
                self._join_readers(node)
        return self._groups

    def _start(self, members: list[Node]) -> None:
        group = Group(members[-1], has_anchor=members[0].op.kind is Kind.ANCHOR)
        self._groups.append(group)
        for member in members:
            group.add(member)
            self._groups_of[member] = [group]

    def _with_epilogue(self, anchor: Node) -> list[Node]:
        """Returns the anchor, and the most elementwise nodes after it that leave one result.

        That result is the only value to store.
        """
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
            if node.op.kind is not Kind.ELEMENTWISE or not self._is_free(node, anchor):
                break
            if node.outputs[0].shape != anchor.outputs[0].shape or weight > _MOST_WEIGHT // 2:
                break
            members.append(node)
            closed = closed if waiting else len(members)
        return members[:closed]

    def _with_chain(self, anchor: Node) -> list[Node]:
        """Returns the first chain that starts at the anchor, or else the anchor, with epilogues."""
        first = self._with_epilogue(anchor)
        chains = self._patterns.get(anchor.place.site, ())
        return next(filter(None, (self._following(chain, first) for chain in chains)), first)

    def _following(self, chain: Chain, first: list[Node]) -> list[Node] | None:
        members, parts = list(first), dict[str, Node]()
        for name, operator in chain.operators.items():
            part = self._only_reader(members[-1]) if parts else first[0]
            if part is None or part.op.name != operator:
                return None
            members += self._with_epilogue(part) if parts else []
            parts[name] = part
        return members if chain.holds(parts) else None

    def _only_reader(self, node: Node) -> Node | None:
        """Returns the result's only reader, if that is free and has it as its first operand."""
        value = node.outputs[0]
        users = self._users.get(value, [])
        if len(users) != 1 or value in self._results or not self._is_free(users[0], node):
            return None
        return (
            users[0] if users[0].inputs[0] is value and users[0].inputs.count(value) == 1 else None
        )

    def _is_free(self, node: Node, partner: Node) -> bool:
        return node not in self._groups_of and node.place.site is partner.place.site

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
        if node.place.site is not group.last.place.site:
            return False
        if not group.has_anchor:
            return True
        inside = [user for user in users if user in group.nodes]
        if any(user.op.kind is Kind.ANCHOR or user in group.feeding for user in inside):
            group.feeding.add(node)
            return kind is Kind.VIEW or (kind is Kind.ELEMENTWISE and node not in self._after_work)
        size = node.outputs[0].size
        if any(user in group.repeated or user.outputs[0].size != size for user in inside):
            group.repeated.add(node)
            return kind is Kind.VIEW
        return kind is Kind.VIEW or (kind is Kind.ELEMENTWISE and node not in self._reduced)

    def _joins_reductions(self, node: Node) -> bool:
        """Says whether it merges results of reductions, which its own kernel need not store."""
        size = node.outputs[0].size
        producers = {x.node for x in node.inputs if x.size == size and len(self._users[x]) == 1}
        return len(producers & self._reduced) > 1
