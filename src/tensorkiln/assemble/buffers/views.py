"""Defines views, which say where a value lies in another's memory, and a model's plan of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.graph.growth import StateGrowth
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Pitches
from tensorkiln.ops.host import ALIAS
from tensorkiln.runtime.manifest import Copy


class View(NamedTuple):
    """Places a value `offset` bytes after the start of `base`.

    The value's layout and pitches give its strides.
    """

    base: Value
    offset: Index = 0
    pitches: Pitches = ()


@dataclass
class BufferPlan:
    """Says where each value lies. One without a view has a dense buffer of its own."""

    requests: dict[Node, KernelRequest]
    """The kernels to launch. A kernel node that is not here has nothing left to do."""
    written_in_place: dict[Value, View] = field(default_factory=dict)
    """Values that are written into a later value's buffer. The base owns that buffer.

    A value that a loop carries and updates in place is one too. Its base is the body's result.
    """
    read_in_place: dict[Value, View] = field(default_factory=dict)
    """Values that are never written, but read from their operand, which is the base."""
    remainders: dict[Node, Node] = field(default_factory=dict)
    """For a concatenation with only some parts in place, the kernel that writes the others."""
    updated: dict[Node, Value] = field(default_factory=dict)
    """For an update in place, the operand that its result replaces."""
    grown: dict[Node, StateGrowth] = field(default_factory=dict)
    """The kernels that extend a state. In a stream, the result takes over the input's memory."""
    pitch_sizes: dict[Node, tuple[Index, ...]] = field(default_factory=dict)
    """The values of the symbols in a kernel's pitches."""
    copies: list[Copy] = field(default_factory=list)
    """The kernels that still copy, each with its reason."""

    @classmethod
    def without_views(cls, graph: Graph, requests: Mapping[Node, KernelRequest]) -> BufferPlan:
        """Makes the plan in which every kernel runs, and only aliases share memory."""
        plan = cls(dict(requests))
        plan._add_aliases(graph)
        return plan

    def _add_aliases(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op is ALIAS:
                self.read_in_place[node.outputs[0]] = View(node.inputs[0])
            elif node not in self.requests:
                for subgraph in node.subgraphs:
                    self._add_aliases(subgraph)

    def source_of(self, value: Value) -> Value:
        """Returns the value that was written where this one is read, which may be itself."""
        while value in self.read_in_place:
            value = self.read_in_place[value].base
        return value

    def location(self, value: Value) -> View:
        """Returns a view whose base is the owner of the value's buffer."""
        if view := self.read_in_place.get(value):
            owner, offset, _ = self.location(view.base)
            return View(owner, offset + view.offset, view.pitches)
        return self.written_in_place.get(value) or View(value)
