"""Spells arithmetic with the instructions that a VTA has, where it lacks the obvious one."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import INT32, Array
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.runtime.devices.vta.hardware import MOST_NARROW_SHIFT, Vta


def with_substitutes(graph: Graph, hardware: Vta) -> Graph:
    """Returns a graph with the same results. What has no substitute is left for placement."""
    shifts = {node: found for node in graph.nodes if (found := _as_shifts(node, hardware))}
    if not shifts:
        return graph
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for node in graph.nodes:
        b.sources, types = node.sources, [x.type for x in node.outputs]
        if node in shifts:
            op, operand, parts = shifts[node]
            result = new.get(operand, operand)
            for amounts in parts:
                result = b.apply(op, result, b.constant(amounts, INT32))
            new[node.outputs[0]] = result
        else:
            # Not `apply`, which would share what the quantiser has given each layer for itself.
            inputs = [new.get(x, x) for x in node.inputs]
            copy = b.add(node.op, inputs, node.attributes, types, node.subgraphs)
            new.update(zip(node.outputs, copy.outputs, strict=True))
    return b.finish([new.get(x, x) for x in graph.outputs], graph.output_names)


def _as_shifts(node: Node, hardware: Vta) -> tuple[str, Value, list[Array]] | None:
    """Returns an operator, its operand and each amount in turn, if they must replace the node."""
    op = node.op.name
    if op not in ("mul", "shl", "shr") or node.outputs[0].dtype is not INT32:
        return None
    operand, other = node.inputs
    if op == "mul" and operand.data is not None:
        operand, other = other, operand
    if (constant := other.data) is None or not constant.size:
        return None
    if op == "mul":
        if hardware.has_alu_mul or ((constant <= 0) | (constant & (constant - 1) != 0)).any():
            return None
        return "shl", operand, _in_steps(np.frexp(constant)[1] - 1, hardware)
    if constant.min() < 0 or constant.max() > 31:
        return None
    parts = _in_steps(constant, hardware)
    return (op, operand, parts) if len(parts) > 1 else None


def _in_steps(amounts: Array, hardware: Vta) -> list[Array]:
    if hardware.has_wide_shift:
        return [amounts]
    done = range(0, max(int(amounts.max()), 1), MOST_NARROW_SHIFT)
    return [np.clip(amounts - so_far, 0, MOST_NARROW_SHIFT) for so_far in done]
