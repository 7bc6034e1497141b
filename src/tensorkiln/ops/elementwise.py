"""Defines operators that apply a scalar expression to each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.graph.operator import Kind, Operator, operator
from tensorkiln.ir import expr
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.index import Index, Shape
from tensorkiln.ir.scalar_ops import SCALAR_OPS
from tensorkiln.ir.tensor import Indices, Tensor, compute

_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "and", "or", "xor"}


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Returns the shape that the operands broadcast to.

    The builder has already made every dimension either 1 or the common one.
    """
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((d for d in column if d != 1), 1) for column in zip(*padded, strict=True))


def broadcast_indices(shape: Shape, indices: Sequence[Index]) -> Indices:
    """Returns where an operand of this shape is read, for an element of the common shape."""
    own = indices[len(indices) - len(shape) :]
    return tuple(0 if extent == 1 else index for extent, index in zip(shape, own, strict=True))


def elementwise(name: str, element: Callable[..., Expr], **fields: Any) -> Operator:
    """Makes an operator from a function of its operands' elements and its attributes."""

    def define(*operands: Tensor, **attributes: Any) -> Tensor:
        return compute(
            name,
            common_shape([x.shape for x in operands]),
            lambda i: element(*(x[broadcast_indices(x.shape, i)] for x in operands), **attributes),
        )

    return operator(Kind.ELEMENTWISE, name=name, **fields)(define)


def _cast(x: Expr, *, to: DType) -> Expr:
    return expr.cast(x, to)


def _bitcast(x: Expr, *, to: DType) -> Expr:
    return expr.bitcast(x, to)


ELEMENTWISE = [
    *(elementwise(x, partial(expr.call, x), commutative=x in _COMMUTATIVE) for x in SCALAR_OPS),
    elementwise("select", expr.select),
    elementwise("cast", _cast),
    elementwise("bitcast", _bitcast),
    elementwise("copy", lambda x: x),
]
