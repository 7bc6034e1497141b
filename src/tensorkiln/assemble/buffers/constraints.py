"""Says whether a node can read or write a value that lies in another's buffer."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.assemble.buffers.movement import MustCopy, keeps_axes
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.layout import Pitches
from tensorkiln.targets.kind import kind_of

_LINE_BYTES = 64
"""Shorter rows share cache lines and leave vectors part empty, which costs more than a copy."""


def check_alignment(
    node: Node, request: KernelRequest | None, target: Target, starts: Sequence[Index]
) -> None:
    """Refuses byte offsets that the node may not be given. A host's node has no request."""
    needed = _view_alignment(request) or kind_of(target).memory(target).alignment
    if any(start % needed != 0 for start in starts):
        raise MustCopy(f"{_node_name(node)} needs an address that is a multiple of {needed}")


def check_pitches(
    node: Node, request: KernelRequest | None, value: Value, pitches: Pitches
) -> None:
    """Refuses gaps between a value's rows, if the node cannot take them or would be slowed."""
    if request is None or not _view_alignment(request):
        raise MustCopy(f"{_node_name(node)} needs a dense tensor")
    order = value.type.layout.order
    first = max(order.index(axis) for axis, _ in pitches)
    row = product(value.shape[axis] for axis in order[first:]) * value.dtype.size
    if isinstance(row, int) and row < _LINE_BYTES:
        raise MustCopy(f"its rows would be shorter than {_LINE_BYTES} bytes")
    # An elementwise schedule for dense operands lays its vectors across the ends of rows.
    if request.trace is not None and not request.problem.anchors and row % _LINE_BYTES != 0:
        raise MustCopy(f"{_node_name(node)} was tuned for a dense tensor")
    if _reshapes(node, value):
        raise MustCopy(f"{_node_name(node)} reshapes it, which is slow across gaps")


def _view_alignment(request: KernelRequest | None) -> int | None:
    if request is None or request.is_library:
        return None
    return kind_of(request.problem.target).view_alignment


def _reshapes(kernel: Node, operand: Value) -> bool:
    (body,) = kernel.subgraphs
    inlined = {x for x, outer in zip(body.inputs, kernel.inputs, strict=True) if outer is operand}
    for step in body.nodes:
        if step.op.kind is not Kind.ANCHOR and not inlined.isdisjoint(step.inputs):
            old, new = step.inputs[0].shape, step.outputs[0].shape
            if step.op.name == "reshape" and not keeps_axes(old, new):
                return True
            inlined.update(step.outputs)
    return False


def _node_name(node: Node) -> str:
    return "".join(node.sources[:1]) or f"a {node.op.name}"
