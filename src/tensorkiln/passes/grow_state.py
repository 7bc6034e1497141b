"""Finds the state that only gains rows, and has it grow where it lies.

Such a state lies with blocks of the growing axis outermost. No address then depends on the length,
and growing only adds to the end.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.index import Index, Symbol
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.host import REQUIRE
from tensorkiln.passes.rewrite import Rewriting

BLOCK_ROWS = 64


class GrownGraph(NamedTuple):
    graph: Graph
    layouts: dict[str, Layout]
    """For each input that now grows in place."""
    refusals: dict[str, str]
    """For each of the others, the reason."""


class _CannotGrow(Exception):
    """Tells users why a state is copied in each run."""


class _Growth(NamedTuple):
    past: Value
    output: Value
    joining: Node
    layout: Layout


def grow_state(graph: Graph, pairs: Mapping[str, str], has_device: bool) -> GrownGraph:
    """Makes a `grow` of each node that adds rows to a state. `pairs` has outputs by input."""
    if has_device or not pairs:
        return GrownGraph(graph, {}, dict.fromkeys(pairs, "the target has a device"))
    inputs = {x.name: x for x in graph.inputs}
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    finder, found, refusals = _GrowthFinder(graph), {}, {}
    for input, output in pairs.items():
        try:
            found[input] = finder.growth(inputs[input], outputs.get(output))
        except _CannotGrow as refusal:
            refusals[input] = str(refusal)
    grown = _GrowthRewriting(list(found.values())).rebuild(graph) if found else graph
    return GrownGraph(grown, {name: growth.layout for name, growth in found.items()}, refusals)


class _GrowthFinder:
    def __init__(self, graph: Graph) -> None:
        self._users, self._uses = graph.users(), graph.use_counts()
        self._outputs = graph.outputs
        margins = (node.attributes["margins"] for node in graph.nodes if node.op is REQUIRE)
        self._zeros = {x for each in margins for x in each if -x in each}
        """The differences between sizes that every run checks to be zero."""

    def growth(self, past: Value, output: Value | None) -> _Growth:
        if output is None or output.producer("if", "loop"):
            raise _CannotGrow("its output comes from a branch or a loop")
        # A model of 16-bit floats joins the rows in float32.
        joined = output.node.inputs[0] if output.node and output.producer("cast") else output
        joining = joined.producer("concat", "append")
        way = self._way_from(past, joining.inputs[0]) if joining and joining.inputs[1:] else None
        if not joining or way is None or output.dtype is not past.dtype:
            raise _CannotGrow("its output is not its input followed by new rows")
        axis = joining.attributes["axis"]
        if not isinstance(past.shape[axis], Symbol):
            raise _CannotGrow("its input has a fixed length")
        if any(self._uses[value] > 1 for value in way):
            raise _CannotGrow("something else reads its input")
        if self._outputs.count(output) > 1:
            raise _CannotGrow("another output is the same tensor")
        if any(user.op.kind is Kind.HOST for user in self._users.get(output, ())):
            raise _CannotGrow("a branch or a loop reads its output")
        return _Growth(past, output, joining, self._layout(joined, axis))

    def _way_from(self, past: Value, value: Value) -> list[Value] | None:
        """Lists the values from an input to a widened or renamed form of it, if this is one."""
        way = [value]
        while node := value.node:
            source = node.inputs[0] if node.inputs else value
            if node.op.name == "cast":
                is_same = source is past and source.dtype.size == 2 and value.dtype.size > 2
                is_same &= source.dtype.is_float and value.dtype.is_float
            else:
                is_same = node.op.name == "slice" and all(
                    start == 0 and step == 1 and self._are_equal(before, after)
                    for start, step, before, after in zip(
                        node.attributes["starts"],
                        node.attributes["steps"],
                        source.shape,
                        value.shape,
                        strict=True,
                    )
                )
            if not is_same:
                return None
            way.append(value := source)
        return way if value is past else None

    def _are_equal(self, one: Index, other: Index) -> bool:
        return one == other or one - other in self._zeros

    def _layout(self, joined: Value, axis: int) -> Layout:
        """Puts a block's rows side by side if they are a product's columns, as keys are."""
        others = [(other, 0) for other in range(joined.rank) if other != axis]
        inner = len(others) if self._is_columns(joined, joined.shape[axis]) else axis
        return Layout(((axis, 0), *others[:inner], (axis, BLOCK_ROWS), *others[inner:]))

    def _is_columns(self, joined: Value, rows: Index) -> bool:
        waiting, seen = [joined], {joined}
        while waiting:
            value = waiting.pop()
            for user in self._users.get(value, ()):
                if user.op.name == "matmul" and user.inputs[1] is value:
                    if isinstance(value.shape[-1] - rows, int):  # A sink is one more column.
                        return True
                elif user.op.kind in (Kind.VIEW, Kind.ELEMENTWISE) or user.op.name == "pad":
                    waiting += set(user.outputs) - seen
                    seen.update(user.outputs)
        return False


class _GrowthRewriting(Rewriting):
    def __init__(self, growths: list[_Growth]) -> None:
        super().__init__(())
        self._by_node = {growth.joining: growth for growth in growths}
        self._rounding = {x.output.node for x in growths} - self._by_node.keys()
        self._grown: dict[Value, Value] = {}
        """For what stands for each joined value, the state itself, which may be narrower."""

    def _copy(self, node: Node, inputs: list[Value]) -> tuple[Value, ...]:
        if node in self._rounding:
            return (self._grown[inputs[0]],)
        if not (growth := self._by_node.get(node)):
            return super()._copy(node, inputs)
        past = next(x for x in self._inputs if x.name == growth.past.name)
        (joined,), axis = node.outputs, node.attributes["axis"]
        new, *starts = inputs[1:]
        if node.op.name == "concat" and starts:
            new, starts = self.apply("concat", new, *starts, axis=axis), []
        state = self.apply(
            "grow",
            past,
            new if new.dtype is past.dtype else self.apply("cast", new, to=past.dtype),
            *starts,
            axis=axis,
            shape=joined.shape,
            kept=node.attributes.get("kept", past.shape[axis]),
            layout=str(growth.layout),
        )
        result = state if joined.dtype is past.dtype else self.apply("cast", state, to=joined.dtype)
        self._grown[result] = state
        return (result,)
