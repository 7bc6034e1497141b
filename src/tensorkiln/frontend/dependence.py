"""Traces something that must be known at compile time back to the inputs that it depends on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.input_facts import NeedsSpecialisingError
from tensorkiln.graph.ir import Node, Value, indices_in
from tensorkiln.ir.index import Index, Symbol, SymInt

__all__ = ["NeedsSpecialisingError", "not_known"]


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
