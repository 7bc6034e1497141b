"""Operators that combine elements along whole axes."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir import tensor
from tensorkiln.ir.expr import call
from tensorkiln.ir.index import Index
from tensorkiln.ir.tensor import MAX, MIN, PRODUCT, SUM, Indices, Tensor, compute

REDUCERS = {reducer.name: reducer for reducer in (SUM, PRODUCT, MAX, MIN)}


def along(indices: Indices, axes: Sequence[int], positions: Sequence[Index]) -> Indices:
    """`indices`, with `positions` in place of those on `axes`."""
    moved = dict(zip(axes, positions, strict=True))
    return tuple(moved.get(axis, index) for axis, index in enumerate(indices))


def reduced(name: str, x: Tensor, axes: Sequence[int], op: str) -> Tensor:
    shape = along(x.shape, axes, [1] * len(axes))
    extents = [x.shape[axis] for axis in axes]
    return tensor.reduce(name, shape, extents, lambda i, k: x[along(i, axes, k)], REDUCERS[op])


@operator(Kind.REDUCTION)
def reduce(x: Tensor, *, axes: tuple[int, ...], op: str) -> Tensor:
    """`op` is `add`, `mul`, `max` or `min`. The axes stay, with size 1."""
    return reduced(op, x, axes, op)


def softmax_of(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The numerators of a softmax, and their sums."""
    peak = reduced("peak", x, axes, "max")
    first = [0] * len(axes)
    weights = compute("weights", x.shape, lambda i: call("exp", x[i] - peak[along(i, axes, first)]))
    return weights, reduced("mass", weights, axes, "add")


@operator(Kind.REDUCTION)
def softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    weights, mass = softmax_of(x, axes)
    first = [0] * len(axes)
    return compute("softmax", x.shape, lambda i: weights[i] * (1 / mass[along(i, axes, first)]))
