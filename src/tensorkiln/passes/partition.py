"""Gives each node its place, and replaces each region of a library or a device with a kernel."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value, lead_of
from tensorkiln.graph.operator import Kind, operators
from tensorkiln.graph.place import Place
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.fuse import outline


@dataclass(frozen=True)
class Assignment:
    """Holds what has been decided for the nodes of one graph, without those of its subgraphs."""

    place_of: Callable[[Node], Place]
    """It is also asked about the copies that results need."""
    regions: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    """For a node that is taken together with others, all of them."""


@dataclass(eq=False)
class _NodeGroup:
    """Holds nodes that run together: a region, or one node that is left to fusion."""

    nodes: list[Node]
    is_region: bool
    library: str | None
    before: set[_NodeGroup] = field(default_factory=set)
    after: set[_NodeGroup] = field(default_factory=set)


def outline_regions(
    graph: Graph, assign: Callable[[Graph], Assignment], merging: Collection[str] = ()
) -> Graph:
    """Applies `assign` to a graph and its subgraphs. Regions of a library in `merging` may join.

    Afterwards each result is written by a node of its own, which may be a new copy.
    """
    assignment = assign(graph)
    units = _units(graph, assignment, merging)
    _merge(units, merging)
    position = {node: number for number, node in enumerate(graph.nodes)}
    users, results, b = graph.users(), set(graph.outputs), Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for unit in _in_order(units, position):
        nodes = sorted(unit.nodes, key=position.__getitem__)
        if unit.is_region:
            outputs = _read_outside(nodes, users, results)
            body, operands = outline(nodes, outputs, assignment.place_of)
            op, attributes, bodies = KERNEL, {}, [body]
        else:
            (node,) = nodes
            op, attributes = node.op, dict(node.attributes)
            operands, outputs = list(node.inputs), list(node.outputs)
            bodies = [outline_regions(each, assign, merging) for each in node.subgraphs]
        b.sources = tuple(dict.fromkeys(source for node in nodes for source in node.sources))
        inputs, types = [new.get(x, x) for x in operands], [x.type for x in outputs]
        made = b.add(op, inputs, attributes, types, bodies, assignment.place_of(lead_of(nodes)))
        new.update(zip(outputs, made.outputs, strict=True))
    own = _own_results(b, [new.get(x, x) for x in graph.outputs], assignment)
    return b.finish(own, graph.output_names)


def _own_results(b: Builder, results: list[Value], assignment: Assignment) -> list[Value]:
    """Copies each result that no kernel would write, or that is returned twice."""
    b.sources, own = (), dict[Value, None]()
    for value in results:
        node = value.node
        if value in own or not node or (node.op.kind is Kind.HOST and node.op is not KERNEL):
            copy = b.add(operators()["copy"], [value], {}, [value.type])
            copy.place, (value,) = assignment.place_of(copy), copy.outputs
        own[value] = None
    return list(own)


def _read_outside(
    nodes: list[Node], users: Mapping[Value, list[Node]], results: set[Value]
) -> list[Value]:
    inside, values = set(nodes), (value for node in nodes for value in node.outputs)
    return [x for x in values if x in results or not inside.issuperset(users.get(x, ()))]


def _units(
    graph: Graph, assignment: Assignment, merging: Collection[str]
) -> dict[_NodeGroup, None]:
    unit_of: dict[Node, _NodeGroup] = {}
    effect: Node | None = None
    for node in graph.nodes:
        if node not in unit_of:
            region = assignment.regions.get(node)
            library = assignment.place_of(node).library if region else None
            unit = _NodeGroup(list(region or [node]), bool(region), library)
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


def _merge(units: dict[_NodeGroup, None], libraries: Collection[str]) -> None:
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


def _has_detour(first: _NodeGroup, second: _NodeGroup) -> bool:
    waiting = list(second.before - {first})
    seen = set(waiting)
    while waiting:
        before = waiting.pop().before
        if first in before:
            return True
        waiting += before - seen
        seen |= before
    return False


def _absorb(unit: _NodeGroup, other: _NodeGroup) -> None:
    unit.nodes += other.nodes
    for neighbour in other.before:
        neighbour.after = neighbour.after - {other} | {unit}
    for neighbour in other.after:
        neighbour.before = neighbour.before - {other} | {unit}
    unit.before = (unit.before | other.before) - {unit, other}
    unit.after = (unit.after | other.after) - {unit, other}


def _in_order(
    units: Mapping[_NodeGroup, None], position: Mapping[Node, int]
) -> Iterator[_NodeGroup]:
    """Yields the groups as close to the graph's own order as the regions allow."""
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
