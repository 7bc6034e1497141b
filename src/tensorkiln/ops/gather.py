"""Operators that read at positions that are themselves data."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.base.dtypes import INT64, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, cast, fail, guard, in_range, select, to_index
from tensorkiln.ir.index import Index
from tensorkiln.ir.tensor import Indices, Tensor, compute


def at_checked(position: Expr, extent: Index, dtype: DType, read: Callable[[Index], Expr]) -> Expr:
    """`read(position)`, where negative positions count from the end and any outside fail the run."""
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
