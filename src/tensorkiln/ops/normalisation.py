"""Defines the normalisation of groups of channels, over all their positions."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.base.dtypes import FLOAT64, DType
from tensorkiln.graph.operator import Kind, Requirement, equal, operator
from tensorkiln.ir.expr import Expr, call, cast, from_index
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.tensor import SUM, Indices, Tensor, compute, jointly, reduce_tuple
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.ops.movement import reshape
from tensorkiln.ops.reduction import reduced

_TWO_SUMS = jointly(SUM, SUM)


def _divisible(x: Tensor, *, groups: int | None, epsilon: float) -> Iterator[Requirement]:
    if groups:
        yield equal(x.shape[1] % groups, 0, x.shape[1], f" channels do not make {groups} groups")


def _count(terms: Index, dtype: DType) -> Expr:
    return cast(from_index(terms), dtype)


@operator(Kind.REDUCTION, requirements=_divisible)
def standardise(x: Tensor, *, groups: int | None, epsilon: float) -> Tensor:
    """Gives each group of channels in (batch, channel, ...) a mean of 0 and a variance of 1.

    Without `groups`, each channel is one.
    """
    if groups:
        batch, channels, *spatial = x.shape
        split = reshape.compute(x, shape=(batch, groups, channels // groups, *spatial))
        assert isinstance(split, Tensor)
        joined = reshape.compute(_by_channel(split, epsilon), shape=x.shape)
        assert isinstance(joined, Tensor)
        return joined
    return _by_channel(x, epsilon)


def _by_channel(x: Tensor, epsilon: float) -> Tensor:
    axes, count = range(2, x.rank), _count(product(x.shape[2:]), x.dtype)
    total = reduced("total", x, axes, "add")
    mean = compute("mean", total.shape, lambda i: total[i] / count)

    def deviation(i: Indices) -> Expr:
        return x[i] - mean[broadcast_indices(mean.shape, i)]

    squares = compute("squares", x.shape, lambda i: deviation(i) * deviation(i))
    spread = reduced("spread", squares, axes, "add")
    factor = compute("factor", total.shape, lambda i: 1 / call("sqrt", spread[i] / count + epsilon))
    return compute(
        "standardise", x.shape, lambda i: deviation(i) * factor[broadcast_indices(mean.shape, i)]
    )


def standardise_by_wide_sums(x: Tensor, *, groups: int | None, epsilon: float) -> Tensor:
    """Computes `standardise` of float32 from one pass of float64 sums for each channel.

    The mean square less the squared mean cancels, but float64 then still errs by less than the
    rounding of the mean to float32 does. No index of `x` is divided, so any layout vectorises.
    """
    batch, channels, *spatial = x.shape
    size = channels // groups if groups else 1

    def powers(i: Indices, k: Indices) -> list[Expr]:
        wide = cast(x[(*i, *k)], FLOAT64)
        return [wide, wide * wide]

    sums = totals = reduce_tuple("sums", (batch, channels), spatial, powers, _TWO_SUMS)
    if groups and size != 1:
        totals = reduce_tuple(
            "totals",
            (batch, groups),
            [size],
            lambda i, k: [each[i[0], i[1] * size + k[0]] for each in sums],
            _TWO_SUMS,
        )

    def moment(power: int, i: Indices) -> Expr:
        return totals[power - 1][i[0], i[1] // size] / _count(size * product(spatial), FLOAT64)

    def inverse_deviation(i: Indices) -> Expr:
        variance = call("max", moment(2, i) - moment(1, i) * moment(1, i), 0)
        return 1 / call("sqrt", cast(variance, x.dtype) + epsilon)

    mean = compute("mean", (batch, channels), lambda i: cast(moment(1, i), x.dtype))
    factor = compute("factor", (batch, channels), inverse_deviation)
    return compute("standardise", x.shape, lambda i: (x[i] - mean[i[:2]]) * factor[i[:2]])
