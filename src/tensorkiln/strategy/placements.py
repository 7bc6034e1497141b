"""Where each node of a graph runs, once a plan or a device has had its say on the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.workload import Workload
from tensorkiln.offload.coverage import coverage_of
from tensorkiln.offload.partition import NO_PATTERN, Placement
from tensorkiln.ops.host import KERNEL
from tensorkiln.strategy.select import Selection


def placements_in(selection: Selection, target: Target) -> tuple[Placement, ...]:
    """A plan gives a library whole kernels, so the nodes of one share their reasons."""
    regions = itertools.count(1)

    def visit(graph: Graph) -> Iterator[Placement]:
        for node in graph.nodes:
            if origin := selection.origins.get(node):
                algorithm = node.attributes.get("algorithm")
                library = algorithm if algorithm in target.libs else None
                others = (name for name in target.libs if name != library)
                declines = {name: _reason(origin, name, target) for name in others}
                if "on_host" in origin.attributes:
                    declines[target.kind] = origin.attributes["on_host"]
                elif target.has_device:
                    library = target.kind
                region = next(regions) if library else None
                for part in origin.subgraphs[0].nodes:
                    if part.op.name != "full":
                        yield Placement(part.op.name, part.sources, library, region, declines)
            elif node.op is not KERNEL:
                for subgraph in node.subgraphs:
                    yield from visit(subgraph)
                declines = dict.fromkeys(target.libs, NO_PATTERN)
                yield Placement(node.op.name, node.sources, None, None, declines)

    return tuple(visit(selection.graph))


def _reason(kernel: Node, library: str, target: Target) -> str:
    coverage = coverage_of(Workload.of(kernel)[0], library, target)
    return coverage if isinstance(coverage, str) else "the graph plan chose another kernel"
