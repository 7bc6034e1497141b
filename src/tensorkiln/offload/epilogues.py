"""Reads the elementwise operators that a match has after its anchor."""

from __future__ import annotations

from tensorkiln.offload.interface import Tensor


def steps_between(anchor: Tensor, result: Tensor) -> list[tuple[str, Tensor]]:
    """Lists each binary operator on the way from the anchor, with its other operand."""
    steps: list[tuple[str, Tensor]] = []
    while result != anchor:
        assert result.operator
        other, earlier = sorted(result.operands, key=lambda x: _follows(x, anchor))
        steps.insert(0, (result.operator, other))
        result = earlier
    return steps


def aligned(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Returns the shape as it broadcasts against one of this rank."""
    return (1,) * (rank - len(shape)) + shape


def is_along(operand: Tensor, anchor: Tensor, axis: int) -> bool:
    """Says whether an operand has one number for each index of one axis of the anchor."""
    wanted = tuple(n if other == axis else 1 for other, n in enumerate(anchor.shape))
    return operand.scalar is None and aligned(operand.shape, len(wanted)) == wanted


def is_whole(operand: Tensor, anchor: Tensor) -> bool:
    """Says whether an operand has one number for each element of the anchor."""
    return operand.scalar is None and aligned(operand.shape, len(anchor.shape)) == anchor.shape


def _follows(tensor: Tensor, anchor: Tensor) -> bool:
    return tensor == anchor or any(_follows(x, anchor) for x in tensor.operands)
