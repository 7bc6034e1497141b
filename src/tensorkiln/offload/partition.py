"""Replaces what libraries or a device accept with kernel nodes, each of which is one region."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.offload.interface import Backend
from tensorkiln.offload.matching import Claims, Share, claim_nodes
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.fuse import outline

NO_PATTERN = "no pattern matches"


@dataclass(frozen=True)
class Placement:
    """Where one node runs."""

    operator: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it came from."""
    library: str | None
    region: int | None
    declines: Mapping[str, str]
    """The reason of each library that came first, and did not take it."""


@dataclass(eq=False)
class _Unit:
    """Nodes that run together: a region, or one node that stays with us."""

    library: str | None
    nodes: list[Node]
    before: set[_Unit] = field(default_factory=set)
    after: set[_Unit] = field(default_factory=set)


def partition(graph: Graph, backends: Mapping[str, Backend]) -> tuple[Graph, list[Placement]]:
    """A region's node has the attribute `library`. Back ends are in priority order."""
    merging = {name for name, backend in backends.items() if backend.merges}
    partitioner = _Partitioner(
        "library", list(backends), merging, partial(claim_nodes, backends=backends)
    )
    return partitioner.run(graph), partitioner.placements


def partition_for_device(
    graph: Graph, device: str, claims: Claims[Share]
) -> tuple[Graph, list[Placement]]:
    """Each claim becomes a kernel with the attribute `device`. Subgraphs stay as they are."""
    partitioner = _Partitioner(
        "device", [device], set(), lambda x: claims if x is graph else Claims()
    )
    return partitioner.run(graph), partitioner.placements


class _Partitioner:
    def __init__(
        self,
        attribute: str,
        names: list[str],
        merging: set[str],
        claim: Callable[[Graph], Claims[Any]],
    ) -> None:
        self.placements: list[Placement] = []
        self._attribute, self._names, self._merging, self._claim = attribute, names, merging, claim
        self._regions = 0

    def run(self, graph: Graph) -> Graph:
        claims = self._claim(graph)
        units = _units(graph, claims, self._merging)
        _merge(units, self._merging)
        position = {node: number for number, node in enumerate(graph.nodes)}
        users, results, b = graph.users(), set(graph.outputs), Builder()
        new = {value: b.input(value.name, value.type) for value in graph.inputs}
        for unit in _in_order(units, position):
            nodes = sorted(unit.nodes, key=position.__getitem__)
            self._record(unit.library, nodes, claims)
            if unit.library is None:
                (node,) = nodes
                op, attributes = node.op, node.attributes
                subgraphs = node.subgraphs if op is KERNEL else map(self.run, node.subgraphs)
                operands, outputs, bodies = list(node.inputs), list(node.outputs), list(subgraphs)
            else:
                outputs = _read_outside(nodes, users, results)
                body, operands = outline(nodes, outputs)
                op, attributes, bodies = KERNEL, {self._attribute: unit.library}, [body]
            b.sources = tuple(dict.fromkeys(source for node in nodes for source in node.sources))
            inputs, types = [new.get(x, x) for x in operands], [x.type for x in outputs]
            made = b.add(op, inputs, attributes, types, bodies)
            new.update(zip(outputs, made.outputs, strict=True))
        return b.finish([new.get(x, x) for x in graph.outputs], graph.output_names)

    def _record(self, library: str | None, nodes: list[Node], claims: Claims[Any]) -> None:
        self._regions += library is not None
        asked = self._names[: self._names.index(library)] if library else self._names
        for node in nodes:
            declines = {name: reason_of(claims, node, name) for name in asked}
            region = self._regions if library else None
            self.placements.append(Placement(node.op.name, node.sources, library, region, declines))


def reason_of(claims: Claims[Any], node: Node, library: str) -> str:
    return claims.declines.get(node, {}).get(library, NO_PATTERN)


def _read_outside(
    nodes: list[Node], users: Mapping[Value, list[Node]], results: set[Value]
) -> list[Value]:
    inside, values = set(nodes), (value for node in nodes for value in node.outputs)
    return [x for x in values if x in results or not inside.issuperset(users.get(x, ()))]


def _units(graph: Graph, claims: Claims[Any], merging: set[str]) -> dict[_Unit, None]:
    unit_of: dict[Node, _Unit] = {}
    effect: Node | None = None
    for node in graph.nodes:
        if node not in unit_of:
            claim = claims.of.get(node)
            unit = _Unit(claim.library, list(claim.nodes)) if claim else _Unit(None, [node])
            unit_of.update(dict.fromkeys(unit.nodes, unit))
        unit, needed = unit_of[node], [value.node for value in node.inputs]
        # A node may rely on symbols that were bound or checked before it. Libraries take none.
        if unit.library not in merging:
            needed.append(effect)
        for earlier in {unit_of[each] for each in needed if each} - {unit}:
            unit.before.add(earlier)
            earlier.after.add(unit)
        effect = node if node.has_effect else effect
    return dict.fromkeys(unit_of.values())


def _merge(units: dict[_Unit, None], libraries: set[str]) -> None:
    """Joins neighbours of one library until each remaining pair has another path between them."""
    rank = {unit: number for number, unit in enumerate(units)}
    count = len(units) + 1
    while len(units) < count:
        count = len(units)
        for unit in [each for each in units if each.library in libraries]:
            for earlier in sorted(unit.before, key=rank.__getitem__) if unit in units else ():
                if earlier.library == unit.library and not _has_detour(earlier, unit):
                    _absorb(unit, earlier)
                    del units[earlier]


def _has_detour(first: _Unit, second: _Unit) -> bool:
    waiting = list(second.before - {first})
    seen = set(waiting)
    while waiting:
        before = waiting.pop().before
        if first in before:
            return True
        waiting += before - seen
        seen |= before
    return False


def _absorb(unit: _Unit, other: _Unit) -> None:
    unit.nodes += other.nodes
    for neighbour in other.before:
        neighbour.after = neighbour.after - {other} | {unit}
    for neighbour in other.after:
        neighbour.before = neighbour.before - {other} | {unit}
    unit.before = (unit.before | other.before) - {unit, other}
    unit.after = (unit.after | other.after) - {unit, other}


def _in_order(units: Mapping[_Unit, None], position: Mapping[Node, int]) -> Iterator[_Unit]:
    """As close to the graph's own order as the regions allow."""
    places = {unit: max(position[node] for node in unit.nodes) for unit in units}
    missing = {unit: len(unit.before) for unit in units}
    ready = sorted((places[unit], unit) for unit in units if not unit.before)
    while ready:
        _, unit = heapq.heappop(ready)
        yield unit
        for later in unit.after:
            missing[later] -= 1
            if not missing[later]:
                heapq.heappush(ready, (places[later], later))
