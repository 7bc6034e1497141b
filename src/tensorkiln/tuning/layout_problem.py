"""Poses the choice of one option for every kernel of a graph, as a PBQP.

Each kernel is a variable. So is each tensor: its options are the layout that it is written in, with
the set of layouts that it is then converted to. Readers that want the same layout thereby share a
conversion, as they do in the build.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.layout import Layout
from tensorkiln.targets.common.problem import Problem
from tensorkiln.tuning import pbqp

ConversionCost: TypeAlias = Callable[[Value, Layout, Layout], float]


class Option(NamedTuple):
    problem: Problem
    cost: float


class LayoutSolution(NamedTuple):
    options: dict[Node, int]
    is_optimal: bool


class Conversion(NamedTuple):
    value: Value
    source: Layout
    layout: Layout


class _Ends(NamedTuple):
    """Holds a tensor's layout under each option of its writer, and of each reader."""

    written: list[Layout]
    read: dict[Node | None, list[Layout]]


def _tensors(graph: Graph, options: Mapping[Node, Sequence[Problem]]) -> dict[Value, _Ends]:
    """Returns the layouts in which each tensor could be written and read.

    The host and the caller, for which None stands, write and read only the plain layout.
    """
    found = {x: _Ends([Layout.plain(x.rank)], {}) for x in graph.inputs}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            if value in found and node in options:
                found[value].read[node] = [x.input_layouts[position] for x in options[node]]
            elif value in found:
                found[value].read[None] = [Layout.plain(value.rank)]
        for position, value in enumerate(node.outputs):
            written = [x.output_layouts[position] for x in options.get(node, ())]
            found[value] = _Ends(written or [Layout.plain(value.rank)], {})
    for value in graph.outputs:
        found[value].read[None] = [Layout.plain(value.rank)]
    return found


def conversions(graph: Graph, options: Mapping[Node, Sequence[Problem]]) -> Iterator[Conversion]:
    """Yields each conversion that these options could need.

    With one option for each kernel, those are the ones that the graph does need.
    """
    for value, ends in _tensors(graph, options).items():
        wanted = dict.fromkeys(itertools.chain(*ends.read.values()))
        for source, layout in itertools.product(dict.fromkeys(ends.written), wanted):
            if source != layout:
                yield Conversion(value, source, layout)


def choose(
    graph: Graph, options: Mapping[Node, Sequence[Option]], cost: ConversionCost, seconds: float
) -> LayoutSolution:
    """Chooses each kernel's option, at no more cost than taking the first of every kernel."""
    problem = pbqp.Pbqp()
    variables: dict[Node | None, int] = {
        node: problem.add_variable([option.cost for option in own]) for node, own in options.items()
    }
    start = [0] * len(variables)
    problems = {node: [option.problem for option in own] for node, own in options.items()}
    for value, (written, read) in _tensors(graph, problems).items():
        wanted = list(dict.fromkeys(itertools.chain(*read.values())))
        needed = set(read.get(None, ()))
        states = [
            (source, {source, *copies})
            for source in dict.fromkeys(written)
            for count in range(min(len(read), len(wanted)) + 1)
            for copies in itertools.combinations([x for x in wanted if x != source], count)
            if needed <= {source, *copies}
        ]
        if len(states) == 1 and len(states[0][1]) == 1:
            continue
        tensor = problem.add_variable(
            [sum(cost(value, source, x) for x in held - {source}) for source, held in states]
        )
        start.append(states.index((written[0], {written[0], *(x[0] for x in read.values())})))
        if value.node in variables:
            fits = [[layout == source for source, _ in states] for layout in written]
            problem.add_edge(variables[value.node], tensor, np.where(fits, 0, np.inf))
        for reader, layouts in read.items():
            if reader is not None:
                fits = [[layout in held for _, held in states] for layout in layouts]
                problem.add_edge(variables[reader], tensor, np.where(fits, 0, np.inf))
    solution = pbqp.solve(problem, seconds, start)
    chosen = {node: solution.options[variables[node]] for node in options}
    return LayoutSolution(chosen, solution.is_optimal)
