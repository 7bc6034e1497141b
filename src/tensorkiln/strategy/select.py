"""Gives each kernel an algorithm and layouts: a plan's, or else by estimate and in graph order.

Any kernel can read and write any layout, so a conversion is usually part of a neighbour, and a
cost in that neighbour's estimate. It is a kernel of its own only where that is cheaper.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.base.target import Target
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.growth import growth_of
from tensorkiln.graph.ir import Graph, Node, TensorType, Value
from tensorkiln.graph.place import ON_DEVICE, Place, Site
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.host import ALIAS, KERNEL
from tensorkiln.strategy.libraries import required_coverage
from tensorkiln.strategy.place import general_target, target_of
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import kind_of

_CALL_CYCLES = 2000
"""What a conversion costs as a kernel of its own, besides a cycle for each element."""


class Choice(NamedTuple):
    """Pairs a problem, which fixes the layouts, with the algorithm or library that solves it."""

    problem: Problem
    algorithm: str

    def __str__(self) -> str:
        expression, problem = self.problem.workload.reference, self.problem
        operands = zip(expression.inputs, problem.input_layouts, strict=True)
        read = (layout.name for tensor, layout in operands if tensor not in expression.constants)
        written = (layout.name for layout in problem.output_layouts)
        return f"{self.algorithm}: {' + '.join(dict.fromkeys(read))} > {' + '.join(written)}"


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    cycles: float


@lru_cache(maxsize=1024)
def candidates(problem: Problem, any_layout: bool) -> tuple[Estimate, ...]:
    """Lists the ways to solve a problem, cheapest first.

    With `any_layout`, each algorithm is also tried in its natural output layout.
    """
    found = []
    for algorithm in kind_of(problem.target).algorithms:
        if algorithm.applies(problem):
            variants = [problem]
            if any_layout and (natural := algorithm.natural_layout(problem)):
                variants.append(replace(problem, output_layouts=(natural,)))
            found += [Estimate(Choice(v, algorithm.name), algorithm.estimate(v)) for v in variants]
    return tuple(sorted(found, key=lambda candidate: candidate.cycles))


def default_choice(problem: Problem) -> Choice:
    """Returns the algorithm with the lowest estimate, in the problem's own layouts."""
    return candidates(problem, any_layout=False)[0].choice


@dataclass
class Selection:
    """Holds a graph with layouts, and the choice that was made for each of its kernels."""

    graph: Graph
    """With layouts in its types."""
    choices: dict[Node, Choice]
    """For each of its kernel nodes."""
    origins: dict[Node, Node]
    """The fused node that each kernel or alias came from. Conversions have none."""


def select(graph: Graph, target: Target, planned: Mapping[Node, Choice] | None = None) -> Selection:
    """Chooses an algorithm and layouts for each kernel of a fused graph.

    The kernel nodes in `planned` get those choices, with the conversions that they need.
    """
    selection = Selection(graph, {}, {})
    selection.graph = _Selector(target, planned or {}, selection).run(graph)
    return selection


class _Selector:
    def __init__(self, target: Target, planned: Mapping[Node, Choice], into: Selection) -> None:
        self._target, self._planned, self._into = target, planned, into
        self._b, self._kind = Builder(), kind_of(target)
        self._converted: dict[tuple[Value, Layout], Value] = {}

    def run(self, graph: Graph) -> Graph:
        b = self._b
        state = {
            x.past: x.past.type.with_layout(x.layout) for x in map(growth_of, graph.nodes) if x
        }
        new = {value: b.input(value.name, state.get(value, value.type)) for value in graph.inputs}
        users, uses, results = graph.users(), graph.use_counts(), set(graph.outputs)
        made: Sequence[Value]
        for node in graph.nodes:
            b.sources = node.sources
            inputs, types = [new.get(x, x) for x in node.inputs], [x.type for x in node.outputs]
            if choice := self._planned.get(node):
                inputs = list(map(self._laid_out, inputs, choice.problem.input_layouts))
            if node.op is not KERNEL:
                subgraphs = [
                    _Selector(self._target, {}, self._into).run(each) for each in node.subgraphs
                ]
                operands = list(map(self._laid_out, inputs))
                made = b.add(node.op, operands, node.attributes, types, subgraphs).outputs
            elif growth := growth_of(node):
                read = tuple(x.type.layout for x in inputs)
                problem = Problem(Workload.of(node)[0], self._target, read, (growth.layout,))
                made = self._add_kernel(node, inputs, default_choice(problem))
            elif node.place.library:
                made = self._offloaded(
                    node, inputs, [_is_private(x, users, results) for x in node.outputs]
                )
            elif self._is_accelerated(node):
                made = self._accelerated(node, inputs)
            elif is_alias(node, [x.type.layout for x in inputs], results, uses):
                alias = b.add(ALIAS, inputs, {}, types)
                self._into.origins[alias], made = node, alias.outputs
            elif choice:
                made = self._add_kernel(node, inputs, choice)
            else:
                is_private = _is_private(value := node.outputs[0], users, results)
                made = self._by_estimate(node, inputs, users.get(value, []) if is_private else None)
            new.update(zip(node.outputs, made, strict=True))
        outputs = [new[x] if growth_of(x.node) else self._laid_out(new[x]) for x in graph.outputs]
        return b.finish(outputs, graph.output_names)

    def _by_estimate(
        self, node: Node, inputs: list[Value], readers: list[Node] | None
    ) -> Sequence[Value]:
        """Adds a kernel, chosen by estimate. `readers` is None if its result must be plain."""
        layouts = (tuple(x.type.layout for x in values) for values in (inputs, node.outputs))
        problem = Problem(Workload.of(node)[0], target_of(node, self._target), *layouts)
        value, is_single = node.outputs[0], len(node.outputs) == 1
        plain, free = candidates(problem, False)[0], candidates(problem, is_single)[0]
        if is_single and readers is not None:
            choice = _for_readers(free.choice, value, readers)
            choice = _for_libraries(choice, value, readers, self._target)
            return self._add_kernel(node, inputs, self._packed(node, choice, readers))
        if free.cycles + _CALL_CYCLES + typical(value.size) < plain.cycles:
            return [self._laid_out(x) for x in self._add_kernel(node, inputs, free.choice)]
        return self._add_kernel(node, inputs, plain.choice)

    def _is_accelerated(self, kernel: Node) -> bool:
        return kernel.place.site is Site.DEVICE and not self._kind.runs_any_kernel

    def _accelerated(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        workload = Workload.of(node)[0]
        layouts = self._kind.layer_layouts(workload, self._target)
        inputs = list(map(self._laid_out, inputs, layouts[0]))
        problem = Problem(workload, self._target, *layouts)
        return self._add_kernel(node, inputs, default_choice(problem))

    def _packed(self, node: Node, choice: Choice, readers: list[Node]) -> Choice:
        """Stores a result as the accelerator wants it, if that reads it or the user asks."""
        value, target = node.outputs[0], self._target
        wanted = [
            self._kind.layer_layouts(Workload.of(x)[0], target)[0][x.inputs.index(value)]
            for x in filter(self._is_accelerated, readers)
        ]
        if node.place.is_packed and (packed := self._kind.packed_layout(value.type, target)):
            wanted.append(packed)
        layouts = tuple(wanted[:1]) or choice.problem.output_layouts
        return Choice(replace(choice.problem, output_layouts=layouts), choice.algorithm)

    def _offloaded(self, node: Node, inputs: list[Value], private: list[bool]) -> Sequence[Value]:
        """Adds a library's kernel. Operands stay as they are if the library can read them so."""
        library, workload = str(node.place.library), Workload.of(node)[0]
        coverage = required_coverage(workload, library, self._target)
        inputs = [
            x if port.accepts(x.type.layout) else self._laid_out(x, port.layouts[0])
            for x, port in zip(inputs, coverage.inputs, strict=True)
        ]
        written = []
        for value, port, is_private in zip(node.outputs, coverage.outputs, private, strict=True):
            plain = value.type.layout
            is_free = port.spelling(plain) == port.layouts[0]
            stays_plain = port.accepts(plain) and (is_free or not is_private)
            written.append(plain if stays_plain else port.layouts[0])
        read = tuple(x.type.layout for x in inputs)
        problem = Problem(workload, self._target, read, tuple(written))
        return self._add_kernel(node, inputs, Choice(problem, library))

    def _add_kernel(self, node: Node, inputs: Sequence[Value], choice: Choice) -> Sequence[Value]:
        layouts = zip(node.outputs, choice.problem.output_layouts, strict=True)
        types = [value.type.with_layout(layout) for value, layout in layouts]
        attributes = {"algorithm": choice.algorithm, "sizes": Workload.of(node)[1]}
        kernel = self._b.add(
            KERNEL, inputs, attributes, types, node.subgraphs, self._place(node, choice)
        )
        self._into.choices[kernel], self._into.origins[kernel] = choice, node
        return kernel.outputs

    def _place(self, node: Node, choice: Choice) -> Place:
        """Returns where a kernel runs, given its choice.

        A graph plan may give a kernel to a library, and a conversion has no place until now.
        """
        if choice.algorithm in self._target.libs:
            return Place(Site.LIBRARY, choice.algorithm)
        if choice.problem.target.has_device:
            return ON_DEVICE
        return (
            Place(reason=node.place.reason or "it converts a layout")
            if self._target.has_device
            else node.place
        )

    def _laid_out(self, value: Value, layout: Layout | None = None) -> Value:
        """Returns the value in this layout, or the plain one. Its readers share a conversion."""
        layout = layout or Layout.plain(value.rank)
        if value.type.layout == layout:
            return value
        if (value, layout) not in self._converted:
            writer = value.producer("kernel")
            target = target_of(writer, self._target) if writer else self._target
            copy, choice = conversion(value.type, layout, target)
            (converted,) = self._add_kernel(copy, [value], choice)
            assert converted.node
            del self._into.origins[converted.node]
            self._converted[value, layout] = converted
        return self._converted[value, layout]


def conversion(source: TensorType, layout: Layout, target: Target) -> tuple[Node, Choice]:
    """Builds a kernel that copies a tensor into another layout."""
    b, type = Builder(), TensorType(source.dtype, source.shape)
    body = b.finish([b.apply("copy", b.input(None, type))])
    node = b.add(KERNEL, [Value(source)], {}, [type], [body])
    problem = Problem(Workload.of(node)[0], general_target(target), (source.layout,), (layout,))
    return node, default_choice(problem)


def is_alias(
    kernel: Node, layouts: Sequence[Layout], results: Container[Value], uses: Mapping[Value, int]
) -> bool:
    """Says whether a fused node needs no code if its operands have these layouts.

    A result can be an alias only of a value that may be written straight to its memory.
    Buffer assignment drops other such kernels, but graph plans must know of these before it runs.
    """
    if len(layouts) != 1 or any(node.op.name != "reshape" for node in kernel.subgraphs[0].nodes):
        return False
    (operand,) = kernel.inputs
    if operand.data is not None or not layouts[0].is_row_major(operand.shape):
        return False
    if kernel.outputs[0] not in results:
        return True
    producer = operand.producer("kernel")
    computes = producer and any(x.op.name != "reshape" for x in producer.subgraphs[0].nodes)
    return bool(computes) and uses[operand] == 1


def _is_private(value: Value, users: Mapping[Value, list[Node]], results: Container[Value]) -> bool:
    """Says whether only kernels read a value, so that it may have any layout."""
    return value not in results and all(x.op is KERNEL for x in users.get(value, ()))


def _for_libraries(choice: Choice, value: Value, readers: list[Node], target: Target) -> Choice:
    """Stores a result as a library that reads it wants it, which saves a conversion."""
    problem = choice.problem
    for reader in readers:
        if library := reader.place.library:
            coverage = required_coverage(Workload.of(reader)[0], library, target)
            port = coverage.inputs[reader.inputs.index(value)]
            if not port.accepts(problem.output_layouts[0]):
                return Choice(replace(problem, output_layouts=port.layouts[:1]), choice.algorithm)
    return choice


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
