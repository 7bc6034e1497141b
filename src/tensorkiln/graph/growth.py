"""Recognises the kernels that extend a model's state where it lies."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.graph.ir import Node, Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Layout


class StateGrowth(NamedTuple):
    """Describes a kernel whose result is its operand `past`, in the same memory, with more rows."""

    past: Value
    layout: Layout
    axis: int
    kept: Index
    """How many of the first rows it is sure to leave as they are."""


def growth_of(node: Node | None) -> StateGrowth | None:
    if node is None or node.op.name != "kernel":
        return None
    (body,) = node.subgraphs
    if not (step := body.outputs[0].producer("grow")):
        return None
    past, given = node.inputs[body.inputs.index(step.inputs[0])], step.attributes
    return StateGrowth(past, Layout.parse(given["layout"]), given["axis"], given["kept"])
