"""Describes the operands of a matrix product by strides, so that views of them need no copy."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tensorkiln.offload.epilogues import aligned
from tensorkiln.offload.interface import Tensor
from tensorkiln.offload.nvidia.layers import stored

_MOST_BATCHES = 65535
"""The most blocks along a grid's last axis."""


@dataclass(frozen=True)
class StridedMatrices:
    """Describes a batch of matrices in memory. Strides count elements."""

    tensor: Tensor
    rows: int
    columns: int
    is_transposed: bool
    """Whether each column is contiguous. Otherwise each row is."""
    pitch: int
    """The stride from one contiguous row or column to the next."""
    batch_stride: int


@dataclass(frozen=True)
class BatchedProduct:
    batches: int
    left: StridedMatrices
    right: StridedMatrices


def product_of(anchor: Tensor) -> BatchedProduct | str:
    """Returns a `matmul` as one batch of products, or the reason why it is not one."""
    batch = anchor.shape[:-2]
    left, right = (_matrices(operand, batch) for operand in anchor.operands)
    if isinstance(left, str):
        return left
    if isinstance(right, str):
        return right
    batches = math.prod(batch)
    if batches > 1 and not right.batch_stride and not left.is_transposed:
        pitch = left.pitch if left.rows > 1 else left.batch_stride
        if left.batch_stride == left.rows * pitch and pitch >= left.columns:
            batches, left = 1, replace(left, rows=batches * left.rows, pitch=pitch)
    if batches > _MOST_BATCHES:
        return f"it has over {_MOST_BATCHES:,} batches"
    return BatchedProduct(batches, left, right)


def _matrices(operand: Tensor, batch: tuple[int, ...]) -> StridedMatrices | str:
    strides = _strides(operand)
    if strides is None:
        return "an operand is reshaped after it is transposed"
    *own, rows, columns = aligned(operand.shape, len(batch) + 2)
    *outer, down, across = aligned(strides, len(batch) + 2)
    axes = [
        (n, step * (mine > 1)) for n, mine, step in zip(batch, own, outer, strict=True) if n > 1
    ]
    batch_stride = axes[-1][1] if axes else 0
    if any(step != n * inner for (_, step), (n, inner) in itertools.pairwise(axes)):
        return "an operand's matrices are not evenly spaced"
    if columns == 1 or across == 1:
        is_transposed, pitch = False, down if rows > 1 else columns
    elif rows == 1 or down == 1:
        is_transposed, pitch = True, across
    else:
        return "neither the rows nor the columns of an operand are contiguous"
    return StridedMatrices(stored(operand), rows, columns, is_transposed, pitch, batch_stride)


def _strides(view: Tensor) -> tuple[int, ...] | None:
    """Returns the strides of a view of a row-major tensor, if it has any."""
    if view.operator is None:
        return _dense(view.shape)
    (source,) = view.operands
    if (strides := _strides(source)) is None or view.operator == "decode":
        return strides
    if view.operator == "transpose":
        return tuple(strides[axis] for axis in view.attributes["order"])
    steps = zip(source.shape, strides, _dense(source.shape), strict=True)
    return _dense(view.shape) if all(n == 1 or a == b for n, a, b in steps) else None


def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
