"""Defines operators that only move elements. Axes are never negative here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import Kind, Requirement, at_least, equal, operator
from tensorkiln.ir.expr import Expr, Operand, all_of, guard, in_range, nonnegative
from tensorkiln.ir.index import (
    Index,
    Shape,
    maximum,
    minimum,
    product,
    ravel,
    replaced,
    total,
    unravel,
)
from tensorkiln.ir.tensor import Indices, Tensor, compute


def _same_count(x: Tensor, *, shape: Shape) -> Iterator[Requirement]:
    for extent in shape:
        yield at_least(extent, 0, "a dimension cannot be ", extent)
    have, want = product(x.shape), product(shape)
    yield equal(have, want, "cannot reshape ", have, " elements into a shape that holds ", want)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Yields the shortest runs of axes that hold the same elements in both shapes."""
    i = j = 0
    while i < len(old) or j < len(new):
        ends = (
            (a, b)
            for a in range(i + 1, len(old) + 1)
            for b in range(j + 1, len(new) + 1)
            if product(old[i:a]) == product(new[j:b])
        )
        a, b = next(ends, (len(old), len(new)))
        yield slice(i, a), slice(j, b)
        i, j = a, b


@operator(Kind.VIEW, requirements=_same_count, view=lambda x, shape: x.reshape(shape))
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    runs = list(_matching_runs(x.shape, shape))

    def element(i: Indices) -> Expr:
        return x[[k for old, new in runs for k in unravel(ravel(i[new], shape[new]), x.shape[old])]]

    return compute("reshape", shape, element)


def _is_permutation(x: Tensor, *, order: tuple[int, ...]) -> tuple[()]:
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{list(order)} is not an order of the {x.rank} axes of the input")
    return ()


@operator(Kind.VIEW, requirements=_is_permutation, view=lambda x, order: np.transpose(x, order))
def transpose(x: Tensor, *, order: tuple[int, ...]) -> Tensor:
    shape = [x.shape[axis] for axis in order]
    return compute("transpose", shape, lambda i: x[[i[order.index(a)] for a in range(x.rank)]])


def broadcasts_to(own: Index, wanted: Index) -> Requirement:
    distance = minimum(maximum(own - wanted, wanted - own), maximum(own - 1, 1 - own))
    return at_least(0, distance, "a dimension of ", own, " cannot be broadcast to ", wanted)


def _broadcastable(x: Tensor, *, shape: Shape) -> Iterator[Requirement]:
    if x.rank > len(shape):
        raise ModelError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    for extent in shape:
        yield at_least(extent, 0, "a dimension cannot be ", extent)
    yield from map(broadcasts_to, x.shape, shape[len(shape) - x.rank :])


@operator(Kind.VIEW, requirements=_broadcastable)
def broadcast(x: Tensor, *, shape: Shape) -> Tensor:
    """Repeats `x` to fill `shape`.

    A size that may be either 1 or the wanted one gets a stride of 0 or 1 at run time.
    """
    skipped = len(shape) - x.rank
    strides = [
        1 if minimum(own, 2) == minimum(wanted, 2) else minimum(maximum(own - 1, 0), 1)
        for own, wanted in zip(x.shape, shape[skipped:], strict=True)
    ]
    return compute(
        "broadcast", shape, lambda i: x[[k * s for k, s in zip(i[skipped:], strides, strict=True)]]
    )


@operator(Kind.VIEW, name="slice")
def strided_slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    """Takes a strided range along each axis.

    The caller has clamped the range, so that every element that it names exists.
    """
    return compute(
        "slice", shape, lambda i: x[[a + k * s for a, k, s in zip(starts, i, steps, strict=True)]]
    )


def _joinable(*parts: Tensor, axis: int, ends: Shape = ()) -> Iterator[Requirement]:
    for part in parts[1:]:
        if (part.rank, part.dtype) != (parts[0].rank, parts[0].dtype):
            raise ModelError("the inputs differ in rank or element type")
        for other, (a, b) in enumerate(zip(parts[0].shape, part.shape, strict=True)):
            if other != axis:
                yield equal(a, b, f"the inputs differ along axis {other}: ", a, " and ", b)


@operator(Kind.INJECTIVE, requirements=_joinable)
def concat(*parts: Tensor, axis: int, ends: Shape = ()) -> Tensor:
    """Joins tensors along `axis`. `ends` may give shorter names for where the parts end."""
    edges = (0, *(ends or accumulate(part.shape[axis] for part in parts)))

    def element(i: Indices, first: int, stop: int) -> Expr:
        if stop - first == 1:
            return parts[first][replaced(i, axis, i[axis] - edges[first])]
        middle = (first + stop) // 2
        is_early = nonnegative(edges[middle] - 1 - i[axis])
        return guard(is_early, element(i, first, middle), element(i, middle, stop))

    shape = replaced(parts[0].shape, axis, edges[-1])
    return compute("concat", shape, lambda i: element(i, 0, len(parts)))


def padded(x: Tensor, before: Sequence[Index], after: Sequence[Index], fill: Operand) -> Tensor:
    """Puts `x` inside a border of `fill`. A negative width cuts elements off."""
    if all(width == 0 for width in (*before, *after)):
        return x

    def element(i: Indices) -> Expr:
        inner = [index - width for index, width in zip(i, before, strict=True)]
        return guard(all_of(map(in_range, inner, x.shape)), x[inner], fill)

    return compute("padded", list(map(total, zip(before, x.shape, after, strict=True))), element)


def _leaves_something(
    x: Tensor, fill: Tensor, *, before: Shape, after: Shape
) -> Iterator[Requirement]:
    for extent in map(total, zip(before, x.shape, after, strict=True)):
        yield at_least(extent, 0, "the pads leave a dimension of ", extent)


@operator(Kind.INJECTIVE, requirements=_leaves_something)
def pad(x: Tensor, fill: Tensor, *, before: Shape, after: Shape) -> Tensor:
    result = padded(x, before, after, fill[()])
    return compute("pad", result.shape, lambda i: result[i])


def _has_edges(x: Tensor, *, before: Shape, after: Shape, mode: str) -> Iterator[Requirement]:
    for extent, a, b in zip(x.shape, before, after, strict=True):
        yield at_least(extent, minimum(a + b, 1), f"an empty axis cannot be padded in mode {mode}")


@operator(Kind.INJECTIVE, requirements=_has_edges)
def extend(x: Tensor, *, before: Shape, after: Shape, mode: str) -> Tensor:
    """Puts `x` inside a border of its own elements. `mode` is `edge`, `wrap` or `reflect`."""

    def source(index: Index, extent: Index, a: Index, b: Index) -> Index:
        if a == 0 and b == 0:
            return index
        if mode == "edge":
            return maximum(minimum(index - a, extent - 1), 0)
        if mode == "wrap":
            return (index - a) % maximum(extent, 1)
        period = 2 * extent - 2
        phase = (index - a) % maximum(period, 1)
        return minimum(phase, period - phase)

    shape = list(map(total, zip(before, x.shape, after, strict=True)))
    return compute("extend", shape, lambda i: x[list(map(source, i, x.shape, before, after))])
