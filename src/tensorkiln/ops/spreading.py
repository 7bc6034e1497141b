"""Defines the second half of a transposed convolution: from channels out to positions.

Both operators read channels that are ordered (group, tap, channel within the group), where a group
has `width` channels. With channels last in memory, whole vectors then move together.
"""

from __future__ import annotations

from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, all_of, guard, in_range, nonnegative
from tensorkiln.ir.index import Index, Shape, ceil_div, maximum, product, ravel
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce


def _channel(channel: Index, tap: Indices, size: Shape, groups: Index, width: Index) -> Index:
    group = 0 if groups == 1 else channel // maximum(width, 1)
    return channel + (group * (product(size) - 1) + ravel(tap, size)) * width


@operator(Kind.VIEW)
def interleave(
    x: Tensor, *, groups: Index, width: Index, strides: tuple[int, ...], starts: Shape, shape: Shape
) -> Tensor:
    """Moves channels out to positions, where each tap is one phase of the strides.

    `starts` and `shape` crop the spatial axes.
    """

    def element(i: Indices) -> Expr:
        whole = [(at + start, s) for at, start, s in zip(i[2:], starts, strides, strict=True)]
        channel = _channel(i[1], tuple(at % s for at, s in whole), strides, groups, width)
        return x[(i[0], channel, *(at // s for at, s in whole))]

    return compute("interleave", (x.shape[0], groups * width, *shape), element)


@operator(Kind.REDUCTION)
def overlap_add(
    x: Tensor,
    *,
    groups: Index,
    width: Index,
    size: Shape,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    starts: Shape,
    shape: Shape,
) -> Tensor:
    """Adds up the overlapping windows of taps, of which each position of `x` holds one."""
    axes = list(zip(size, strides, dilations, strict=True))

    def term(i: Indices, k: Indices) -> Expr:
        taps, sources, conditions = [], [], []
        for axis, (length, stride, dilation) in enumerate(axes):
            at = i[2 + axis] + starts[axis]
            # Without dilation, only every stride-th tap can land on a position.
            tap = at % stride + k[axis] * stride if dilation == 1 else k[axis]
            origin = at - tap * dilation
            taps.append(tap)
            sources.append(origin // stride)
            conditions += [
                nonnegative(length - 1 - tap),
                nonnegative(-(origin % stride)),
                in_range(origin // stride, x.shape[2 + axis]),
            ]
        channel = _channel(i[1], tuple(taps), size, groups, width)
        return guard(all_of(conditions), x[(i[0], channel, *sources)], 0)

    steps = [
        ceil_div(length, stride) if dilation == 1 else length for length, stride, dilation in axes
    ]
    return reduce("overlap_add", (x.shape[0], groups * width, *shape), steps, term)
