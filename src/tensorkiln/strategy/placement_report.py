"""Reports where each node of a compiled graph runs, and why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.place import Site
from tensorkiln.graph.workload import Workload
from tensorkiln.offload.coverage import coverage_of
from tensorkiln.offload.matching import NO_PATTERN
from tensorkiln.ops.host import KERNEL
from tensorkiln.strategy.select import Selection


@dataclass(frozen=True)
class Placement:
    """Records where one node runs."""

    operator: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it came from."""
    library: str | None
    """The library, or the kind of the device."""
    region: int | None
    declines: Mapping[str, str]
    """The reason of each library or device that came first, and did not take it."""


def placements_in(selection: Selection, target: Target) -> tuple[Placement, ...]:
    """Lists the nodes kernel by kernel, so a view is there once for each kernel that reads it."""
    regions = itertools.count(1)

    def visit(graph: Graph) -> Iterator[Placement]:
        for node in graph.nodes:
            if origin := selection.origins.get(node):
                device = target.kind if origin.place.site is Site.DEVICE else None
                library = node.place.library or device
                region, shared = (
                    next(regions) if library else None,
                    _declines(origin, library, target),
                )
                for part in origin.subgraphs[0].nodes:
                    if part.op.name != "full":
                        declines = {**part.place.declines, **shared}
                        yield Placement(part.op.name, part.sources, library, region, declines)
            elif node.op is not KERNEL:
                for subgraph in node.subgraphs:
                    yield from visit(subgraph)
                declines = dict.fromkeys(target.libs, NO_PATTERN)
                yield Placement(node.op.name, node.sources, None, None, declines)

    return tuple(visit(selection.graph))


def _declines(kernel: Node, library: str | None, target: Target) -> dict[str, str]:
    """Returns why the device or each library did not take a kernel.

    A device or a graph plan decides on whole kernels, so the nodes of one share the reasons.
    """
    if kernel.place.reason:
        return {target.kind: kernel.place.reason}
    if kernel.place.library or kernel.place.declines:
        return {}
    others = (name for name in target.libs if name != library)
    found = {name: coverage_of(Workload.of(kernel)[0], name, target) for name in others}
    planned = "the graph plan chose another kernel"
    return {name: x if isinstance(x, str) else planned for name, x in found.items()}
