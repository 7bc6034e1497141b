"""Traces something that must be known at compile time back to the inputs that it depends on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.text import quote_all
from tensorkiln.graph.ir import Node, Value, indices_in
from tensorkiln.ir.index import Index, Symbol, SymInt


class NeedsSpecialisingError(UnsupportedError):
    """Signals that a rank, an axis or a mode is not known until some of the graph's inputs are."""

    def __init__(
        self,
        subject: str,
        values: Iterable[str] = (),
        shapes: Iterable[str] = (),
        containers: Iterable[str] = (),
        needs_data: bool = False,
    ) -> None:
        self.values = tuple(values)
        """The inputs whose elements it depends on."""
        self.shapes = tuple(shapes)
        """The inputs whose shapes it depends on, where the model leaves those open."""
        self.needs_data = needs_data
        """Whether one of `values` is more than a switch, which is a single integer or bool."""
        needs = []
        if self.values:
            needs.append(f"the value of {quote_all(self.values)} (make it an initialiser)")
        if self.shapes:
            needs.append(f"the shape of {quote_all(self.shapes)} (give it in the input shapes)")
        if names := quote_all(containers):
            needs.append(f"what {names} holds (make each tensor in it an input of its own)")
        super().__init__(
            f"{subject} must be known when compiling, but depends on {' and on '.join(needs)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ("", self.values, self.shapes, (), self.needs_data), {"args": self.args}


def not_known(
    subject: str,
    roots: Iterable[Value | Index],
    inputs: Sequence[Value],
    nodes: Iterable[Node],
    origins: Mapping[Value, Value],
) -> UnsupportedError:
    """Returns the error for `roots`, which had to be constant, in the graph built so far.

    `origins` has the value of an enclosing graph that each input of a subgraph stands for.
    """
    binders = {bound: node for node in nodes for bound in node.defined_symbols}
    reached: set[Value | Index | Node] = set()
    stack: list[Value | Index | Node] = list(roots)
    while stack:
        item = stack.pop()
        if item in reached:
            continue
        reached.add(item)
        if isinstance(item, Value) and item in origins:
            stack.append(origins[item])
        elif isinstance(item, Value):
            stack += [*item.shape, item.node] if item.node else item.shape
        elif isinstance(item, Node):
            stack += [*item.inputs, *indices_in(tuple(item.attributes.values()))]
        elif isinstance(item, Symbol) and item in binders:
            stack.append(binders[item])
        elif isinstance(item, SymInt):
            stack += item.variables
    values = [x.name for x in inputs if x.name and x in reached]
    shapes = [x.name for x in inputs if x.name and not reached.isdisjoint(indices_in(x.shape))]
    if not values and not shapes:
        return UnsupportedError(f"{subject} must be known when compiling, but cannot be folded")
    needs_data = any(x.name in values and (x.dtype.is_float or x.size != 1) for x in inputs)
    return NeedsSpecialisingError(subject, values, shapes, needs_data=needs_data)
