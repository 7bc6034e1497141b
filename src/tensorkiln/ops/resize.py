"""Resizes along one axis: finds each element's sources and their weights, and sums them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from operator import add

from tensorkiln.base.dtypes import FLOAT32, FLOAT64
from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import Expr, call, cast, const, from_index, select, to_index
from tensorkiln.ir.index import Index, maximum, minimum, replaced
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce

_MOST_WRITTEN_OUT = 4


def clamped(index: Index, extent: Index) -> Index:
    return maximum(minimum(index, extent - 1), 0)


def filter_weight(mode: str, offset: Expr, slope: float = -0.75) -> Expr:
    """Evaluates the `linear` or `cubic` filter.

    It is exactly zero at whole offsets other than 0.
    """
    x = call("abs", offset)
    if mode == "linear":
        return call("max", 1 - x, 0)
    near, far = (x - 1) * ((x * (slope + 2) - 1) * x - 1), (x - 1) * (x - 2) * (x - 2) * slope
    return select(x >= 2, 0, select(x > 1, far, near))


@operator(Kind.VIEW)
def repeat(x: Tensor, *, factors: tuple[int, ...]) -> Tensor:
    """Repeats each element `factors[axis]` times along each axis."""
    shape = [extent * factor for extent, factor in zip(x.shape, factors, strict=True)]
    return compute("repeat", shape, lambda i: x[[k // f for k, f in zip(i, factors, strict=True)]])


@operator(Kind.INJECTIVE)
def resize_coordinates(
    numerator: Tensor,
    denominator: Tensor,
    *region: Tensor,
    length: Index,
    resized: Index,
    transformation: str,
    single_precision: bool,
) -> Tensor:
    """Finds where each element of the result lies in the input, under an ONNX transformation.

    The operands are float64 scalars. The scale is a fraction, so that ties stay exact, and `region`
    is the two ends of a crop. `single_precision` rounds a quotient to float32, which undoes the
    rounding in a scale that was given in float32: a third must step by exactly three.
    """
    old, new = from_index(length, FLOAT64), from_index(resized, FLOAT64)
    zero = const(0, FLOAT64)

    def unscaled(x: Expr) -> Expr:
        quotient = x * denominator[()] / numerator[()]
        return cast(cast(quotient, FLOAT32), FLOAT64) if single_precision else quotient

    def transformed(x: Expr) -> Expr:
        match transformation:
            case "asymmetric":
                return unscaled(x)
            case "tf_half_pixel_for_nn":
                return unscaled(x + 0.5)
            case "pytorch_half_pixel":
                return select(new > 1, unscaled(x + 0.5) - 0.5, zero)
            case "half_pixel_symmetric":
                return (old - unscaled(new)) / 2 + unscaled(x + 0.5) - 0.5
            case "align_corners":
                return select(new > 1, x * (old - 1) / (new - 1), zero)
            case "tf_crop_and_resize":
                start, end = (bound[()] for bound in region)
                along = select(new > 1, x / (new - 1), 0.5)
                return (start * (1 - along) + end * along) * (old - 1)
        return unscaled(x + 0.5) - 0.5

    def element(i: Indices) -> Expr:
        x = from_index(i[0], FLOAT64)
        if region:
            return transformed(x)
        return select(numerator[()].equal(denominator[()]), x, transformed(x))

    return compute("resize_coordinates", (resized,), element)


@operator(Kind.INJECTIVE)
def resize_weights(offsets: Tensor, *, mode: str, slope: float) -> Tensor:
    return compute(
        "resize_weights", offsets.shape, lambda i: filter_weight(mode, offsets[i], slope)
    )


def _has_source(x: Tensor, firsts: Tensor, *weights: Tensor, axis: int) -> Iterator[Requirement]:
    wanted = firsts.shape[0]
    yield at_least(x.shape[axis], minimum(wanted, 1), "an empty axis cannot grow to ", wanted)


@operator(Kind.INJECTIVE, requirements=_has_source)
def resample_nearest(x: Tensor, positions: Tensor, *, axis: int) -> Tensor:
    """Reads `x` at `positions` along `axis`. One outside the axis stands for its nearest end."""

    def element(i: Indices) -> Expr:
        return x[replaced(i, axis, clamped(to_index(positions[i[axis]]), x.shape[axis]))]

    return compute("resample_nearest", replaced(x.shape, axis, positions.shape[0]), element)


@operator(Kind.REDUCTION, requirements=_has_source)
def resample(x: Tensor, firsts: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """Computes element `i` by weighing the elements from `firsts[i]` on by `weights[:, i]`.

    The ends repeat.
    """
    shape, taps = replaced(x.shape, axis, firsts.shape[0]), weights.shape[0]

    def term(i: Indices, k: Indices) -> Expr:
        position = clamped(to_index(firsts[i[axis]]) + k[0], x.shape[axis])
        weight = weights[k[0], i[axis]]
        # An axis that turns out to keep its size must not let a NaN into its neighbours.
        return select(weight.equal(0), 0, weight * x[replaced(i, axis, position)])

    if isinstance(taps, int) and taps <= _MOST_WRITTEN_OUT:
        written = range(taps)
        return compute(
            "resample", shape, lambda i: functools.reduce(add, (term(i, (k,)) for k in written))
        )
    return reduce("resample", shape, [taps], term)
