"""Chooses each kernel's algorithm and the layout of its result, by estimate and in graph order.

Any kernel can read and write any layout, so a conversion is usually part of a neighbour, and a
cost in that neighbour's estimate. It is a kernel of its own only where that is cheaper.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.base.target import Target
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, TensorType, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.host import ALIAS, KERNEL
from tensorkiln.strategy import ALGORITHMS
from tensorkiln.strategy.cpu.machine import conversion_cycles
from tensorkiln.strategy.problem import Problem


class Choice(NamedTuple):
    problem: Problem
    algorithm: str


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    cycles: float


@lru_cache(maxsize=1024)
def candidates(problem: Problem, any_layout: bool) -> tuple[Candidate, ...]:
    """The ways to solve a problem, cheapest first, with other output layouts if those are free."""
    found = []
    for algorithm in ALGORITHMS.values():
        if algorithm.target_kind == problem.target.kind and algorithm.applies(problem):
            variants = [problem]
            if any_layout and (natural := algorithm.natural_layout(problem)):
                variants.append(replace(problem, output_layouts=(natural,)))
            found += [Candidate(Choice(v, algorithm.name), algorithm.estimate(v)) for v in variants]
    return tuple(sorted(found, key=lambda candidate: candidate.cycles))


def select(graph: Graph, target: Target) -> tuple[Graph, dict[Node, Choice]]:
    """The graph with layouts in its types, and the choice for each of its kernel nodes."""
    choices: dict[Node, Choice] = {}
    return _select(graph, target, choices), choices


def _select(graph: Graph, target: Target, choices: dict[Node, Choice]) -> Graph:
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    users, uses, results = graph.users(), graph.use_counts(), set(graph.outputs)

    def add_kernel(inputs: Sequence[Value], body: Graph, choice: Choice) -> Node:
        layouts = zip(body.outputs, choice.problem.output_layouts, strict=True)
        types = [value.type.with_layout(layout) for value, layout in layouts]
        kernel = b.add(KERNEL, inputs, {"algorithm": choice.algorithm}, types, [body])
        choices[kernel] = choice
        return kernel

    for node in graph.nodes:
        b.sources = node.sources
        inputs, types = [new.get(x, x) for x in node.inputs], [x.type for x in node.outputs]
        if node.op is not KERNEL:
            subgraphs = [_select(subgraph, target, choices) for subgraph in node.subgraphs]
            made = b.add(node.op, inputs, node.attributes, types, subgraphs)
        elif inputs and _is_alias(node, inputs, node.outputs[0] in results, uses[node.inputs[0]]):
            made = b.add(ALIAS, inputs, {}, types)
        else:
            problem, (body,) = _problem(node, inputs, target), node.subgraphs
            value, readers = node.outputs[0], users.get(node.outputs[0], [])
            plain, free = candidates(problem, False)[0], candidates(problem, len(types) == 1)[0]
            if len(types) == 1 and value not in results and all(x.op is KERNEL for x in readers):
                made = add_kernel(inputs, body, _for_readers(free.choice, value, readers))
            elif free.cycles + conversion_cycles(value.shape) < plain.cycles:
                made = add_kernel(inputs, body, free.choice)
                copy = _conversion(value.type, made.outputs[0])
                choice = candidates(_problem(copy, made.outputs, target), False)[0].choice
                made = add_kernel(made.outputs, copy.subgraphs[0], choice)
            else:
                made = add_kernel(inputs, body, plain.choice)
        new.update(zip(node.outputs, made.outputs, strict=True))
    return b.finish([new[value] for value in graph.outputs], graph.output_names)


def _problem(kernel: Node, inputs: Sequence[Value], target: Target) -> Problem:
    layouts = (tuple(x.type.layout for x in values) for values in (inputs, kernel.outputs))
    return Problem(Workload.of(kernel)[0], target, *layouts)


def _conversion(type: TensorType, source: Value) -> Node:
    """A kernel that copies a value into the plain layout."""
    b = Builder()
    body = b.finish([b.apply("copy", b.input(None, type))])
    return b.add(KERNEL, [source], {}, [type], [body])


def _is_alias(kernel: Node, inputs: list[Value], is_result: bool, operand_uses: int) -> bool:
    """A result can be an alias only of a value that may be written straight to its memory."""
    if len(inputs) != 1 or any(node.op.name != "reshape" for node in kernel.subgraphs[0].nodes):
        return False
    (operand,) = inputs
    if operand.data is not None or not operand.type.layout.is_row_major(operand.shape):
        return False
    return not is_result or (operand.producer("kernel") is not None and operand_uses == 1)


def _for_readers(choice: Choice, value: Value, readers: list[Node]) -> Choice:
    """Stores a result already transposed if its readers all want that, and it costs nothing."""
    orders = set()
    for reader in readers:
        (body,) = reader.subgraphs
        for user in body.users()[body.inputs[reader.inputs.index(value)]]:
            orders.add(user.attributes["order"] if user.op.name == "transpose" else None)
    order = orders.pop() if len(orders) == 1 else None
    if not order or order[-1] != choice.problem.output_layouts[0].order[-1]:
        return choice
    return Choice(
        replace(choice.problem, output_layouts=(Layout.permuted(order),)), choice.algorithm
    )
