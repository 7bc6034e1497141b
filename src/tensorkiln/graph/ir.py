"""Defines the graph IR: typed values, and nodes in an order in which they can run.

Passes do not edit a graph. They build the next one, through `Builder`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.base.dtypes import Array, DType
from tensorkiln.graph.operator import Kind, Operator
from tensorkiln.graph.place import ON_HOST, Place
from tensorkiln.ir.index import Index, Shape, Symbol, SymInt, product
from tensorkiln.ir.layout import Layout


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape
    chosen_layout: Layout | None = None
    """None until layouts are selected, and wherever the plain one is kept."""

    @property
    def layout(self) -> Layout:
        return self.chosen_layout or Layout.plain(len(self.shape))

    @property
    def bytes(self) -> Index:
        return product(self.layout.shape(self.shape)) * self.dtype.size

    def with_layout(self, layout: Layout) -> TensorType:
        plain = layout == Layout.plain(len(self.shape))
        return TensorType(self.dtype, self.shape, None if plain else layout)

    def __str__(self) -> str:
        layout = f"{{{self.chosen_layout}}}" if self.chosen_layout else ""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]{layout}"


@dataclass(eq=False, repr=False)
class Value:
    """Stands for a graph's input, a constant (it has `data`), or a result (it has a `node`)."""

    type: TensorType
    node: Node | None = None
    data: Array | None = None
    name: str | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Index:
        return product(self.type.shape)

    def producer(self, *operators: str) -> Node | None:
        """Returns the node that computes this value, if it is one of these operators."""
        return self.node if self.node and self.node.op.name in operators else None

    def __repr__(self) -> str:
        return f"<{self.node.op if self.node else self.name or 'constant'}: {self.type}>"


@dataclass(eq=False, repr=False)
class Node:
    """Applies one operator to some values, and owns the results."""

    op: Operator
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Value, ...] = ()
    sources: tuple[str, ...] = ()
    """The model's nodes that this one came from, as users know them: `Conv 'stem/conv1'`."""
    subgraphs: tuple[Graph, ...] = ()
    """They see the enclosing graph's symbols, but get its values only through their inputs."""
    place: Place = ON_HOST

    @property
    def defined_symbols(self) -> tuple[Symbol, ...]:
        symbols: tuple[Symbol, ...] = self.attributes.get("defines", ())
        return symbols

    @property
    def has_effect(self) -> bool:
        """Says whether it must run even if no result is used: it checks sizes or binds symbols."""
        return not self.outputs or bool(self.defined_symbols)

    def __repr__(self) -> str:
        return f"<{self.op} from {', '.join(self.sources)}>"


@dataclass(eq=False, repr=False)
class Graph:
    """Holds inputs, outputs, and nodes in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...] = ()

    def has_operator(self, *names: str) -> bool:
        """Says whether a node, here or in a subgraph, is of one of these operators."""
        return any(
            node.op.name in names or any(each.has_operator(*names) for each in node.subgraphs)
            for node in self.nodes
        )

    def use_counts(self) -> Counter[Value]:
        counts = Counter(value for node in self.nodes for value in node.inputs)
        counts.update(self.outputs)
        return counts

    def users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users.setdefault(value, []).append(node)
        return users


def lead_of(members: Sequence[Node]) -> Node:
    """Returns the node that a group is placed by: its first anchor, or else its last."""
    return next((node for node in members if node.op.kind is Kind.ANCHOR), members[-1])


def indices_in(item: Any) -> Iterator[SymInt]:
    """Yields the symbolic integers in a shape or an attribute."""
    if isinstance(item, SymInt):
        yield item
    elif isinstance(item, tuple):
        for element in item:
            yield from indices_in(element)


def without_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return Graph(graph.inputs, tuple(reversed(kept)), graph.outputs, graph.output_names)
