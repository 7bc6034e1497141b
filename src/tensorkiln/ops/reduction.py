"""Defines operators that combine elements along whole axes."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir import tensor
from tensorkiln.ir.expr import Expr, call, select
from tensorkiln.ir.index import Index
from tensorkiln.ir.tensor import REDUCERS, Indices, Tensor, compute
from tensorkiln.ops.elementwise import broadcast_indices


def along(indices: Indices, axes: Sequence[int], positions: Sequence[Index]) -> Indices:
    """Returns `indices`, with `positions` in place of those on `axes`."""
    moved = dict(zip(axes, positions, strict=True))
    return tuple(moved.get(axis, index) for axis, index in enumerate(indices))


def reduced(name: str, x: Tensor, axes: Sequence[int], op: str) -> Tensor:
    shape = along(x.shape, axes, [1] * len(axes))
    extents = [x.shape[axis] for axis in axes]
    return tensor.reduce(name, shape, extents, lambda i, k: x[along(i, axes, k)], REDUCERS[op])


@operator(Kind.REDUCTION)
def reduce(x: Tensor, *, axes: tuple[int, ...], op: str) -> Tensor:
    """Combines elements along `axes` by `add`, `mul`, `max` or `min`.

    The axes stay, with size 1.
    """
    return reduced(op, x, axes, op)


def softmax_of(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the numerators of a softmax, and their sums."""
    # A NaN reaches the whole row through the sum, so the peak need not watch for one.
    peak = reduced("peak", x, axes, "larger")
    first = [0] * len(axes)

    def weight(i: Indices) -> Expr:
        return call("decay", x[i] - peak[along(i, axes, first)])

    weights = compute("weights", x.shape, weight)
    return weights, reduced("mass", weights, axes, "add")


def normalised(x: Tensor, mass: Tensor) -> Tensor:
    """Divides `x` by the sums of a softmax, which are zero only where its rows are empty."""

    def element(i: Indices) -> Expr:
        total = mass[broadcast_indices(mass.shape, i)]
        return x[i] * (1 / select(total.equal(0), 1, total))

    return compute("softmax", x.shape, element)


@operator(Kind.REDUCTION)
def softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return normalised(*softmax_of(x, axes))
