"""Defines matrix products."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import Kind, Requirement, equal, operator
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.tensor import Indices, Tensor, reduce
from tensorkiln.ops.elementwise import broadcast_indices, common_shape


def _conformable(a: Tensor, b: Tensor) -> Iterator[Requirement]:
    if min(a.rank, b.rank) < 2:
        raise ModelError(f"cannot multiply {list(a.shape)} by {list(b.shape)} as matrices")
    columns, rows = a.shape[-1], b.shape[-2]
    yield equal(
        columns, rows, "the left has ", columns, " columns but the right has ", rows, " rows"
    )


@operator(Kind.ANCHOR, requirements=_conformable)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies the matrices in the last two axes.

    The axes before the last two broadcast, once `Builder.broadcast_together` has seen them.
    """

    def term(i: Indices, k: Indices) -> Expr:
        left = (*broadcast_indices(a.shape[:-2], i[:-2]), i[-2], k[0])
        right = (*broadcast_indices(b.shape[:-2], i[:-2]), k[0], i[-1])
        return a[left] * b[right]

    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    return reduce("matmul", (*batch, a.shape[-2], b.shape[-1]), a.shape[-1:], term)
