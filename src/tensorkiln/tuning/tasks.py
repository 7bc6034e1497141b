"""Finds a model's distinct kernels, and the sizes that they run at. That needs no device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.versions import KernelVersion, version_at
from tensorkiln.base.dtypes import Array
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.ir.index import Index, Symbol
from tensorkiln.ir.node import substitute
from tensorkiln.ops.host import DEFINE
from tensorkiln.strategy.select import Choice, Selection
from tensorkiln.targets.common.problem import Problem


@dataclass(eq=False)
class Task:
    """Describes a distinct kernel, as the default build has it."""

    choice: Choice
    sizes: tuple[int, ...]
    nodes: list[Node] = field(default_factory=list)
    seconds: float = 0
    """What all its calls take in one run of the model."""

    @property
    def version(self) -> KernelVersion | None:
        """Returns the version that runs at its sizes, which is then what is tuned."""
        return version_at(KernelRequest(*self.choice), self.sizes)

    @property
    def title(self) -> str:
        anchors = (step.op.name for step in self.choice.problem.anchors)
        steps = (step.op.name for step in self.choice.problem.workload.reference.steps)
        names = "+".join(anchors) or "+".join([*dict.fromkeys(x for x in steps if x != "full")][:3])
        inputs, result = self.nodes[0].inputs, self.nodes[0].outputs[0]
        shapes = ("x".join(map(str, value.shape)) for value in (*inputs[:1], result))
        return f"{names} {' > '.join(shapes)}"


@dataclass(frozen=True)
class Profile:
    """Records where one run of a build spent its time."""

    layers: Mapping[Node, float]
    """By fused node, which is the same in every build of a model."""
    conversions: Mapping[Problem, float]
    conversion_seconds: float

    @classmethod
    def of(cls, selection: Selection, seconds: Mapping[Node, float]) -> Profile:
        """Makes a profile from the seconds of each of the selection's kernels."""
        origins, choices = selection.origins, selection.choices
        copies = [(choices[node].problem, x) for node, x in seconds.items() if node not in origins]
        layers = {origins[node]: x for node, x in seconds.items() if node in origins}
        return cls(layers, dict(copies), sum(x for _, x in copies))


def extract_tasks(selection: Selection, symbols: Mapping[Index, int]) -> list[Task]:
    """Returns a task for each distinct kernel, but for those whose sizes change within a loop."""
    tasks: dict[tuple[Choice, tuple[int, ...]], Task] = {}
    for node, choice in selection.choices.items():
        if (sizes := values_of(node.attributes["sizes"], symbols)) is not None:
            tasks.setdefault((choice, sizes), Task(choice, sizes)).nodes.append(node)
    # A record serves every size of a kernel or a version, so each is tuned at its largest.
    merged: dict[tuple[Choice, KernelVersion | None], Task] = {}
    for task in sorted(tasks.values(), key=lambda task: task.sizes, reverse=True):
        if (largest := merged.setdefault((task.choice, task.version), task)) is not task:
            largest.nodes += task.nodes
    return [task for task in tasks.values() if merged[task.choice, task.version] is task]


def values_of(indices: Sequence[Index], symbols: Mapping[Index, int]) -> tuple[int, ...] | None:
    values = [substitute(index, symbols) for index in indices]
    known = tuple(value for value in values if isinstance(value, int))
    return known if len(known) == len(values) else None


def symbols_from_shapes(graph: Graph, feeds: Mapping[str, Array]) -> dict[Index, int]:
    return {
        extent: size
        for value in graph.inputs
        for extent, size in zip(value.shape, feeds[value.name or ""].shape, strict=True)
        if isinstance(extent, Symbol)
    }


def with_defined(graph: Graph, symbols: Mapping[Index, int]) -> dict[Index, int]:
    """Returns these symbols, and every one that the graph works out from them."""
    known = dict(symbols)
    for node in graph.nodes:
        if node.op is DEFINE and (values := values_of([node.attributes["value"]], known)):
            known[node.defined_symbols[0]] = values[0]
        for subgraph in node.subgraphs:
            known |= with_defined(subgraph, known)
    return known


def size_probe(graph: Graph) -> tuple[Graph, list[Symbol]] | None:
    """Makes a graph whose one result holds the sizes that only a run can tell, if there are any."""
    binders = (node for node in graph.nodes if node.op is not DEFINE)
    symbols = [symbol for node in binders for symbol in node.defined_symbols]
    if not symbols:
        return None
    sizes = Builder().sizes(symbols)
    assert sizes.node
    return Graph(graph.inputs, (*graph.nodes, sizes.node), (sizes,), ("sizes",)), symbols
