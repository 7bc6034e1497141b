"""Shows a kernel's workload as a back end sees it: the matches that cover it, and its boundary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.offload.interface import Match, Region, Tensor
from tensorkiln.offload.matching import Claim, claim_nodes
from tensorkiln.offload.registry import backend_for


@dataclass(frozen=True)
class Port:
    """Describes an input or an output of a region."""

    tensor: Tensor
    layouts: tuple[Layout, ...]
    """Those that the back end can take, best first."""

    def accepts(self, layout: Layout) -> bool:
        return self.tensor.is_constant or self.spelling(layout) is not None

    def spelling(self, layout: Layout) -> Layout | None:
        """Returns the back end's layout that puts every element where this one does."""
        if layout in self.layouts:
            return layout
        same = (x for x in self.layouts if self._varying(x) == self._varying(layout))
        return next(same, None)

    def _varying(self, layout: Layout) -> list[tuple[int, int]]:
        shape = self.tensor.shape
        return [(axis, block) for axis, block in layout.parts if block or shape[axis] != 1]


@dataclass(frozen=True)
class Coverage:
    matches: tuple[Match, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def accepts(self, layouts: Sequence[Layout]) -> bool:
        """Says whether the region can take these layouts, of its inputs and then of its outputs."""
        return all(map(Port.accepts, self.inputs + self.outputs, layouts))

    def region(self, symbol: str, layouts: Sequence[Layout]) -> Region:
        chosen = {
            port.tensor: str(port.layouts[0] if port.tensor.is_constant else port.spelling(layout))
            for port, layout in zip(self.inputs + self.outputs, layouts, strict=True)
        }
        inputs, outputs = (tuple(x.tensor for x in side) for side in (self.inputs, self.outputs))
        return Region(symbol, self.matches, inputs, outputs, chosen)


@lru_cache(maxsize=1024)
def coverage_of(workload: Workload, library: str, target: Target) -> Coverage | str:
    """Returns how a library covers a workload, or why it cannot run all of it as one region."""
    backend, graph = backend_for(library, target), _with_constants(workload)
    claims = claim_nodes(graph, {library: backend})
    if left := [node for node in graph.nodes if node not in claims.of]:
        node = next((each for each in left if each in claims.declines), left[0])
        return f"{node.op.name}: {claims.reason(node, library)}"
    ordered = [claims.of[node] for node in graph.nodes if claims.of[node].nodes[-1] is node]
    if len(ordered) > 1 and not backend.merges:
        return "the kernel is more than one of its patterns"
    first: dict[Value, Claim] = {}
    for claim in reversed(ordered):
        first |= dict.fromkeys(claim.tensors, claim)
    if any(x not in first or (x.data is not None and x.size == 1) for x in graph.inputs):
        return "an operand is unused, or is a single number in memory"
    if any(x.node is None for x in graph.outputs):
        return "a result is not computed"

    def port(value: Value) -> Port:
        tensor = first[value].tensors[value]
        layouts = backend.layouts(first[value].match, tensor)
        return Port(tensor, tuple(map(Layout.parse, layouts)))

    inputs, outputs = tuple(map(port, graph.inputs)), tuple(map(port, graph.outputs))
    return Coverage(tuple(claim.match for claim in ordered), inputs, outputs)


def _with_constants(workload: Workload) -> Graph:
    """Returns a workload's body as patterns expect it.

    Weights are zeros here, which no back end is shown.
    """
    body, expression = workload.body, workload.reference
    new = {value: value for value in body.inputs}
    for value, tensor in zip(body.inputs, expression.inputs, strict=True):
        if tensor in expression.constants:
            new[value] = _filled(value, 0)
    nodes: list[Node] = []
    for node in body.nodes:
        if node.op.name == "full" and node.outputs[0].size == 1:
            new[node.outputs[0]] = _filled(node.outputs[0], node.attributes["value"])
            continue
        copy = replace(node, inputs=tuple(new[x] for x in node.inputs))
        copy.outputs = tuple(Value(x.type, copy) for x in node.outputs)
        new.update(zip(node.outputs, copy.outputs, strict=True))
        nodes.append(copy)
    inputs, outputs = (tuple(new[x] for x in side) for side in (body.inputs, body.outputs))
    return Graph(inputs, tuple(nodes), outputs)


def _filled(value: Value, element: float) -> Value:
    shape = [extent for extent in value.shape if isinstance(extent, int)]
    return Value(value.type, data=np.broadcast_to(np.array(element, value.dtype.numpy), shape))
