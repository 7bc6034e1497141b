"""Defines operators without operands."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType, Scalar
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import choose, const, from_index
from tensorkiln.ir.index import Index, Shape, ravel
from tensorkiln.ir.tensor import Tensor, compute


@operator(Kind.VIEW)
def full(*, value: Scalar, shape: Shape, dtype: DType) -> Tensor:
    return compute("full", shape, lambda i: const(value, dtype))


@operator(Kind.VIEW)
def sizes(*, values: tuple[Index, ...], shape: Shape, dtype: DType) -> Tensor:
    """Makes a small tensor of indices, some of them symbolic. Shape subgraphs fold to this."""
    options = [from_index(value, dtype) for value in values]
    return compute("sizes", shape, lambda i: choose(ravel(i, shape), options))


@operator(Kind.VIEW)
def iota(*, length: Index, dtype: DType) -> Tensor:
    """Counts 0, 1, 2 and so on."""
    return compute("iota", (length,), lambda i: from_index(i[0], dtype))
