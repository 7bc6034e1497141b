"""Gives each node a place: the host, the target's device or a library.

That is all there is to placement. The host program copies whatever crosses between two memories.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.base.errors import TargetError
from tensorkiln.base.notices import warn
from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node, lead_of
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.place import ON_DEVICE, Place, Site
from tensorkiln.graph.workload import Workload
from tensorkiln.offload.interface import Backend
from tensorkiln.offload.matching import Claims, claim_nodes
from tensorkiln.offload.registry import backend_for
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.grouping import Patterns, group_nodes
from tensorkiln.passes.partition import Assignment, outline_regions
from tensorkiln.strategy.half_products import with_narrow_operands, with_rounded_results
from tensorkiln.targets.kind import IS_FLOAT, kind_of, patterns_of


@dataclass(frozen=True)
class DeviceRanges:
    """Holds the parts of a graph that the user has named for the device."""

    is_packed: Callable[[Node], bool] | None = None
    """None packs just what the accelerator reads and writes."""
    is_annotated: Callable[[Node], bool] | None = None
    """None gives the device all that it can run."""


NO_RANGES = DeviceRanges()
_FUSED_WITH_ANOTHER = "our kernel fuses it with a product that no library takes"


def place(
    graph: Graph, target: Target, ranges: DeviceRanges = NO_RANGES, libraries: Sequence[str] = ()
) -> Graph:
    """Returns the graph with a place on each node. Libraries are in priority order.

    A region of a library, or a layer of an accelerator, becomes a kernel. Fusion has the rest.
    """
    graph = kind_of(target).legalise(graph, target)
    if _takes_layers(target, ranges):
        return outline_regions(graph, lambda each: _by_layer(each, target, ranges, each is graph))
    backends = {name: backend_for(name, target) for name in libraries}
    if target.has_device and target.libs:  # A plan may give a kernel to a library later.
        graph = with_narrow_operands(graph)
        graph = with_rounded_results(graph, backends) if backends else graph
    merging = {name for name, backend in backends.items() if backend.merges}
    return outline_regions(graph, partial(_by_node, target, backends), merging)


def target_of(kernel: Node, target: Target) -> Target:
    """Returns the target that a kernel is compiled for. A device's libraries run on the device."""
    return target.host if kernel.place.site is Site.HOST else target


def general_target(target: Target) -> Target:
    """Returns the target itself, or its host if it runs only its own layers.

    That one converts layouts, and its memory holds what branches and loops pass on.
    """
    return target if kind_of(target).runs_any_kernel else target.host


def fusion_patterns(target: Target) -> Patterns:
    return {Site.HOST: patterns_of(target.host), Site.DEVICE: patterns_of(target)}


def require_device_work(fused: Graph, target: Target, ranges: DeviceRanges) -> None:
    """Raises `TargetError` if a device that takes whole layers has taken none."""
    kernels = [node for node in fused.nodes if node.op is KERNEL]
    if not _takes_layers(target, ranges) or any(x.place.site is Site.DEVICE for x in kernels):
        return
    anchored = [node for node in kernels if Workload.of(node)[0].reference.anchors]
    reasons = dict.fromkeys(str(node.place.reason) for node in anchored or kernels)
    advice = " A float model needs calibration data." * (list(reasons) == [IS_FLOAT])
    message = f"No layer can run on {target.kind}: {'; '.join(reasons)}.{advice}"
    if reasons.keys().isdisjoint(kind_of(target).tolerated_refusals):
        raise TargetError(message)
    warn(message)


def _takes_layers(target: Target, ranges: DeviceRanges) -> bool:
    return ranges.is_annotated is not None or not kind_of(target).runs_any_kernel


def _by_node(target: Target, backends: Mapping[str, Backend], graph: Graph) -> Assignment:
    claims, names = claim_nodes(graph, backends), list(backends)
    if target.has_device and claims.of:
        _keep_chains_whole(graph, target, claims)

    def place_of(node: Node) -> Place:
        library = claims.of[node].library if node in claims.of else None
        asked = names[: names.index(library)] if library else names
        declines = {name: claims.reason(node, name) for name in asked}
        if library:
            return Place(Site.LIBRARY, library, declines=declines)
        reason = _node_refusal(node, target, NO_RANGES) if target.has_device else None
        site = Site.DEVICE if target.has_device and not reason else Site.HOST
        return Place(site, reason=reason, declines=declines)

    return Assignment(place_of, {node: claim.nodes for node, claim in claims.of.items()})


def _keep_chains_whole(graph: Graph, target: Target, claims: Claims) -> None:
    """Takes back the products that we fuse with another one, if the libraries leave that to us."""
    # No node has a place yet, so all are at the default site.
    for group in group_nodes(graph, {Site.HOST: patterns_of(target)}):
        products = [node for node in group.nodes if node.op.name == "matmul"]
        taken = [claims.of[node] for node in products if node in claims.of]
        for claim in taken if len(taken) < len(products) else ():
            for node in claim.nodes:
                del claims.of[node]
                claims.declines.setdefault(node, {})[claim.library] = _FUSED_WITH_ANOTHER


def _by_layer(graph: Graph, target: Target, ranges: DeviceRanges, is_outermost: bool) -> Assignment:
    offered = graph.nodes if is_outermost else ()
    reasons = {node: _node_refusal(node, target, ranges) for node in offered}
    layers: dict[Node, tuple[Node, ...]] = {}
    for members in _layers(graph, [node for node in offered if not reasons[node]]):
        if reason := _layer_refusal(members, target, ranges):
            reasons |= dict.fromkeys(members, reason)
        else:
            layers |= dict.fromkeys(members, members)

    def place_of(node: Node) -> Place:
        if node in layers:
            return ON_DEVICE
        reason = reasons.get(node, "it is a copy, or inside a branch or a loop")
        return Place(reason=reason, is_packed=bool(ranges.is_packed and ranges.is_packed(node)))

    return Assignment(place_of, layers)


def _node_refusal(node: Node, target: Target, ranges: DeviceRanges) -> str | None:
    if node.op.kind is Kind.HOST:
        return "it is the host program's own"
    if ranges.is_annotated and any(x.dtype.is_float for x in node.inputs + node.outputs):
        return IS_FLOAT
    return kind_of(target).refuse_node(node, target)


def _layers(graph: Graph, eligible: Sequence[Node]) -> Iterator[tuple[Node, ...]]:
    """Groups the eligible nodes into layers. A layer ends where it narrows its sums."""
    position = {node: number for number, node in enumerate(eligible)}
    ends = list(graph.outputs)
    for node in graph.nodes:
        if node not in position or node.op.kind is Kind.ANCHOR:
            ends += node.inputs
        elif node.op.name == "cast" and node.outputs[0].dtype.size < node.inputs[0].dtype.size:
            ends += node.outputs
    groups = group_nodes(Graph((), tuple(eligible), tuple(ends)), {})
    owners = Counter(node for group in groups for node in group.nodes)
    for group in groups:
        yield tuple(sorted((x for x in group.nodes if owners[x] == 1), key=position.__getitem__))
    yield from ((view,) for view in eligible if owners[view] > 1)


def _layer_refusal(members: Sequence[Node], target: Target, ranges: DeviceRanges) -> str | None:
    if ranges.is_annotated and not ranges.is_annotated(lead_of(members)):
        return "it is outside the annotated range"
    if ranges.is_packed and not ranges.is_packed(lead_of(members)):
        return "it is outside the packed region"
    return kind_of(target).refuse_layer(members, target)
