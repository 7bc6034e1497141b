"""Defines operators that read at positions that are themselves data."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln.base.dtypes import INT64, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import Kind, Requirement, at_least, equal, operator
from tensorkiln.ir.expr import Expr, cast, fail, guard, in_range, select, to_index
from tensorkiln.ir.index import Index, replaced
from tensorkiln.ir.tensor import Indices, Tensor, compute


def at_checked(position: Expr, extent: Index, dtype: DType, read: Callable[[Index], Expr]) -> Expr:
    """Returns `read(position)`, or fails the run if the position is outside the axis.

    Negative positions count from the end.
    """
    if not position.dtype.is_integer:
        raise ModelError(f"indices must be integers, but are {position.dtype}")
    wide = cast(position, INT64)
    index = to_index(select(wide < 0, wide + extent, wide))
    outside = fail(dtype, "index ", wide, " is out of range for an axis of size ", extent)
    return guard(in_range(index, extent), read(index), outside)


@operator(Kind.INJECTIVE)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    end = axis + indices.rank

    def element(i: Indices) -> Expr:
        return at_checked(
            indices[i[axis:end]], x.shape[axis], x.dtype, lambda k: x[(*i[:axis], k, *i[end:])]
        )

    return compute("gather", x.shape[:axis] + indices.shape + x.shape[axis + 1 :], element)


def _within(x: Tensor, indices: Tensor, *, axis: int) -> Iterator[Requirement]:
    for other, (have, want) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis:
            yield at_least(have, want, f"on axis {other} there are ", want, " indices for ", have)


@operator(Kind.INJECTIVE, requirements=_within)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Gathers an element for each index, which replaces its own position along `axis`."""

    def element(i: Indices) -> Expr:
        return at_checked(indices[i], x.shape[axis], x.dtype, lambda k: x[replaced(i, axis, k)])

    return compute("gather_elements", indices.shape, element)


def _same_batch(x: Tensor, indices: Tensor, *, batch_axes: int) -> Iterator[Requirement]:
    for a, b in zip(x.shape[:batch_axes], indices.shape, strict=False):
        yield equal(a, b, "the data has a batch dimension of ", a, " but the indices have ", b)


@operator(Kind.INJECTIVE, requirements=_same_batch)
def gather_nd(x: Tensor, indices: Tensor, *, batch_axes: int) -> Tensor:
    """Gathers the slices of `x` that the rows of `indices` point to.

    The last axis of `indices`, of fixed size, holds positions on the axes after the batch's.
    """
    lead, depth = indices.rank - 1, indices.shape[-1]
    assert isinstance(depth, int)
    end = batch_axes + depth

    def element(i: Indices, found: Indices) -> Expr:
        if len(found) == end:
            return x[(*found, *i[lead:])]
        position = indices[(*i[:lead], len(found) - batch_axes)]
        return at_checked(position, x.shape[len(found)], x.dtype, lambda k: element(i, (*found, k)))

    shape = indices.shape[:-1] + x.shape[end:]
    return compute("gather_nd", shape, lambda i: element(i, i[:batch_axes]))
