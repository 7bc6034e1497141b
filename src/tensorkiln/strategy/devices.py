"""Forms a graph's kernels, and says of each whether the device or its host runs it.

That is all there is to placement: a kernel node with `on_host` has the reason there, and the host
program copies whatever crosses between the two.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.workload import Workload
from tensorkiln.offload.matching import Claims, Share
from tensorkiln.offload.partition import NO_PATTERN, partition_for_device
from tensorkiln.ops.host import KERNEL
from tensorkiln.passes.fuse import fuse, outline
from tensorkiln.passes.grouping import group_nodes
from tensorkiln.targets.vta.layers import NO_MULTIPLY, OPERATORS, layer_of
from tensorkiln.targets.vta.substitutes import with_substitutes

HOST_OPERATORS = {
    "top_k": "sorting",
    "unique": "sorting",
    "true_positions": "a data-dependent shape",
    "suppress_overlaps": "a data-dependent shape",
}
"""Each takes its steps one after another. They are never fused, so they take nothing with them."""
_FLOAT = "it is a float operator"


@dataclass(frozen=True)
class Ranges:
    is_packed: Callable[[Node], bool] | None = None
    """None packs just what the accelerator reads and writes."""
    is_annotated: Callable[[Node], bool] | None = None
    """None gives the device all that it can run."""


def target_of(kernel: Node, target: Target) -> Target:
    return target.host if "on_host" in kernel.attributes else target


def for_any_kernel(target: Target) -> Target:
    """An accelerator runs only its own layers."""
    return target.host if target.vta else target


def fuse_and_place(graph: Graph, target: Target, ranges: Ranges | None = None) -> Graph:
    """Kernels that the graph has already stay as they are."""
    ranges = ranges or Ranges()
    if target.gpu and not ranges.is_annotated:
        return fuse(graph, None, _host_operator)
    cache_bytes = target.cpu.l2_bytes * target.cores // 2
    if not target.has_device:
        return fuse(graph, cache_bytes)
    if target.vta:
        graph = with_substitutes(graph, target.vta)
    graph, placements = partition_for_device(graph, target.kind, _claims(graph, target, ranges))
    reasons = {(x.operator, x.nodes): x.declines[target.kind] for x in placements if x.declines}
    reasons = {node: reason for node, reason in reasons.items() if reason != NO_PATTERN}

    def on_host(members: Sequence[Node]) -> dict[str, Any]:
        lead = _lead(members)
        reason = reasons.get(
            (lead.op.name, lead.sources), "it is a copy, or inside a branch or a loop"
        )
        return {"on_host": reason, "packed": bool(ranges.is_packed and ranges.is_packed(lead))}

    return fuse(graph, cache_bytes, on_host)


def require_device_work(fused: Graph, target: Target) -> None:
    kernels = [node for node in fused.nodes if node.op is KERNEL]
    if not any("device" in node.attributes for node in kernels):
        heavy = [node for node in kernels if Workload.of(node)[0].reference.heavy]
        reasons = dict.fromkeys(node.attributes["on_host"] for node in heavy or kernels)
        advice = " A float model needs calibration data." * (list(reasons) == [_FLOAT])
        message = f"No layer can run on {target.kind}: {'; '.join(reasons)}.{advice}"
        if NO_MULTIPLY not in reasons:
            raise TargetError(message)
        warnings.warn(message, stacklevel=2)  # It suits VTA, so it compiles for every design.


def _host_operator(members: Sequence[Node]) -> Mapping[str, Any]:
    reason = HOST_OPERATORS.get(members[-1].op.name)
    return {"on_host": reason} if reason else {}


def _lead(members: Sequence[Node]) -> Node:
    """A layer goes where its convolution or product does."""
    return next((node for node in members if node.op.kind is Kind.HEAVY), members[-1])


def _claims(graph: Graph, target: Target, ranges: Ranges) -> Claims[Share]:
    claims, eligible = Claims[Share](), []
    for node in graph.nodes:
        if reason := _node_refusal(node, target):
            claims.declines[node] = {target.kind: reason}
        else:
            eligible.append(node)
    for members in _layers(graph, eligible):
        if reason := _layer_refusal(members, target, ranges):
            claims.declines |= {node: {target.kind: reason} for node in members}
        else:
            claims.of |= dict.fromkeys(members, Share(target.kind, members))
    return claims


def _node_refusal(node: Node, target: Target) -> str | None:
    if node.op.kind is Kind.HOST:
        return "it is the host program's own"
    if any(value.dtype.is_float for value in node.inputs + node.outputs):
        return _FLOAT
    if target.vta and node.op.name not in OPERATORS:
        return f"VTA has no {node.op.name}"
    is_widening = node.op.name == "cast" and node.inputs[0].dtype is INT8
    if (
        is_widening
        and node.outputs[0].dtype is INT32
        and target.vta
        and not target.vta.has_acc8_load
    ):
        return "this VTA cannot load int8 into its accumulators (-acc8-load=0)"
    return HOST_OPERATORS.get(node.op.name)


def _layers(graph: Graph, eligible: Sequence[Node]) -> Iterator[tuple[Node, ...]]:
    """Fuses those nodes among themselves. A layer ends where it narrows its sums."""
    position = {node: number for number, node in enumerate(eligible)}
    ends = list(graph.outputs)
    for node in graph.nodes:
        if node not in position or node.op.kind is Kind.HEAVY:
            ends += node.inputs
        elif node.op.name == "cast" and node.outputs[0].dtype.size < node.inputs[0].dtype.size:
            ends += node.outputs
    groups = group_nodes(Graph((), tuple(eligible), tuple(ends)), None)
    owners = Counter(node for group in groups for node in group.nodes)
    for group in groups:
        yield tuple(sorted((x for x in group.nodes if owners[x] == 1), key=position.__getitem__))
    yield from ((view,) for view in eligible if owners[view] > 1)


def _layer_refusal(members: Sequence[Node], target: Target, ranges: Ranges) -> str | None:
    if ranges.is_annotated and not ranges.is_annotated(_lead(members)):
        return "it is outside the annotated range"
    if ranges.is_packed and not ranges.is_packed(_lead(members)):
        return "it is outside the packed region"
    if not target.vta:
        return None
    for amount in (node.inputs[1].data for node in members if node.op.name in ("shr", "shl")):
        if amount is None or ((amount < 0) | (amount > 31)).any():
            return "the ALU shifts by constants from 0 to 31"
    body, operands = outline(members, members[-1].outputs)
    layer = layer_of(Workload.of(Node(KERNEL, tuple(operands), subgraphs=(body,)))[0], target.vta)
    return layer if isinstance(layer, str) else None
