"""Finds a back end's patterns in a graph, and asks it about each match."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, cast

from tensorkiln.base.dtypes import DType
from tensorkiln.graph.ir import Graph, Node, Value, indices_in
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.pattern import Pattern, matches, scalar_of
from tensorkiln.offload.interface import Backend, Match, Tensor

NO_PATTERN = "no pattern matches"
_STAYS_NARROW = "an operand is stored in a narrow form, which only our kernels decode"
_INSIDE, _LEAF = "#inside", "#leaf"


@dataclass(frozen=True, eq=False)
class Claim:
    """Holds a match that a back end has accepted."""

    library: str
    nodes: tuple[Node, ...]
    """In the graph's order, so the last gives the result."""
    match: Match
    tensors: Mapping[Value, Tensor]


@dataclass
class Claims:
    of: dict[Node, Claim] = field(default_factory=dict)
    declines: dict[Node, dict[str, str]] = field(default_factory=dict)
    """For a node, the reason of each library that matched it and declined."""

    def reason(self, node: Node, library: str) -> str:
        return self.declines.get(node, {}).get(library, NO_PATTERN)


def claim_nodes(graph: Graph, backends: Mapping[str, Backend]) -> Claims:
    """Lets each back end in turn take what it accepts of the nodes that are left."""
    matcher = _Matcher(graph)
    for library, backend in backends.items():
        # From the end, so that an operator is met together with all that follows it.
        for node in reversed(graph.nodes):
            if node not in matcher.claims.of and len(node.outputs) == 1:
                matcher.offer(node, library, backend)
    return matcher.claims


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.claims = Claims()
        self._users, self._results = graph.users(), set(graph.outputs)
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._numbers: dict[Value, int] = {}

    def offer(self, root: Node, library: str, backend: Backend) -> None:
        found = sorted(self._found(root, backend), key=lambda each: -len(each[2]))
        for pattern, named, nodes in found:
            if _needs_decoding(nodes):
                # A larger match, which covers the decoding, has a reason that says more.
                for node in nodes:
                    reasons = self.claims.declines.setdefault(node, {})
                    reasons.setdefault(library, f"{pattern}: {_STAYS_NARROW}")
                continue
            reason = _beyond_any_library(nodes)
            if reason is None:
                tensors = self._tensors(nodes)
                names = {name: tensors[value] for name, value in named.items()}
                match = Match(pattern, tensors[root.outputs[0]], names)
                if (reason := backend.decline(match)) is None:
                    claim = Claim(library, nodes, match, tensors)
                    self.claims.of.update(dict.fromkeys(nodes, claim))
                    return
            # Smaller matches come later, and their reasons are more to the point.
            for node in nodes:
                self.claims.declines.setdefault(node, {})[library] = f"{pattern}: {reason}"

    def _found(
        self, root: Node, backend: Backend
    ) -> Iterator[tuple[str, dict[str, Value], tuple[Node, ...]]]:
        for name, pattern in backend.patterns.items():
            for bound in matches(_labelled(pattern), root.outputs[0]):
                inside = {x.node for key, x in bound.items() if key.startswith(_INSIDE) and x.node}
                leaves = {x.node for key, x in bound.items() if key.startswith(_LEAF)}
                if root in inside and inside.isdisjoint(leaves) and self._is_free(inside, root):
                    named = {key: x for key, x in bound.items() if not key.startswith("#")}
                    yield name, named, tuple(sorted(inside, key=self._position.__getitem__))

    def _is_free(self, nodes: set[Node], root: Node) -> bool:
        """Says whether the nodes can be replaced together, leaving only the root's result."""
        for node in nodes:
            if node in self.claims.of or node.op.kind is Kind.HOST or len(node.outputs) != 1:
                return False
        between = (node.outputs[0] for node in nodes - {root})
        return all(x not in self._results and nodes.issuperset(self._users[x]) for x in between)

    def _tensors(self, nodes: tuple[Node, ...]) -> dict[Value, Tensor]:
        tensors: dict[Value, Tensor] = {}
        for node in nodes:
            tensors |= {x: self._leaf(x) for x in node.inputs if x not in tensors}
            tensors[node.outputs[0]] = replace(
                self._leaf(node.outputs[0]),
                operator=node.op.name,
                attributes={name: _public(item) for name, item in node.attributes.items()},
                operands=tuple(tensors[x] for x in node.inputs),
            )
        return tensors

    def _leaf(self, value: Value) -> Tensor:
        number = self._numbers.setdefault(value, len(self._numbers))
        shape, is_constant = cast(tuple[int, ...], value.shape), value.data is not None
        return Tensor(number, value.dtype.name, shape, is_constant, scalar_of(value), None, {}, ())


def _public(attribute: Any) -> Any:
    return attribute.name if isinstance(attribute, DType) else attribute


def _needs_decoding(nodes: tuple[Node, ...]) -> bool:
    """Says whether each run would have to write out a wide copy of an operand of these nodes."""
    for value in (x for node in nodes for x in node.inputs):
        while view := value.producer("reshape", "transpose", "decode"):
            if view.op.name == "decode" and view not in nodes:
                return True
            value = view.inputs[0]
        if value.producer("block_weights", "unpack"):
            return True
    return False


def _beyond_any_library(nodes: tuple[Node, ...]) -> str | None:
    for node in nodes:
        values = node.inputs + node.outputs
        mentioned = (*node.attributes.values(), *(value.shape for value in values))
        for size in indices_in(mentioned):
            return f"the size {size} is not known until run time; give input shapes to fix it"
        if any(value.size == 0 for value in values):
            return "a tensor is empty"
        # Fusion leaves such a constant in memory, where a back end expects its `scalar`.
        if node.op.kind is Kind.ANCHOR and any(scalar_of(x) is not None for x in node.inputs[:2]):
            return "it only multiplies by one number"
    return None


@lru_cache(maxsize=256)
def _labelled(pattern: Pattern) -> Pattern:
    """Names every part of a pattern, so that a match tells which nodes it covers."""
    numbers = itertools.count()

    def label(part: Pattern) -> Pattern:
        if part.alternatives:
            return replace(part, alternatives=tuple(map(label, part.alternatives)))
        part = replace(part, operands=tuple(map(label, part.operands)))
        return part.named(f"{_INSIDE if part.operators else _LEAF}{next(numbers)}")

    return label(pattern)
