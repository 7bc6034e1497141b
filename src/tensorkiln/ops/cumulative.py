"""Computes running totals."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, call, const, nonnegative, select
from tensorkiln.ir.index import high
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.summation import BLOCK_TERMS, rounding_error
from tensorkiln.ir.tensor import Tensor

_IDENTITIES = {"add": 0, "mul": 1, "logaddexp": -math.inf}


def _combined(op: str, a: Expr, b: Expr) -> Expr:
    if op != "logaddexp":
        return call(op, a, b)
    gap = select(a.equal(b), 0, call("abs", a - b))  # Equal infinities have no difference.
    return call("max", a, b) + call("log1p", call("exp", -gap))


@operator(Kind.OPAQUE)
def cumulate(x: Tensor, *, op: str, exclusive: bool, reverse: bool) -> tuple[Tensor, ...]:
    """Computes running totals along the middle one of three axes.

    `op` is `add`, `mul` or `logaddexp`.
    """
    outer, length, inner = x.shape
    r = RoutineBuilder("cumulate")
    y = r.output(x.shape, x.dtype)
    drifts = op == "add" and x.dtype is FLOAT32 and high(length) > BLOCK_TERMS
    lost = r.scratch([outer, inner], x.dtype) if drifts else None
    with r.rows([outer], length * inner) as (row,), r.loop(length) as step:
        here, before = (length - 1 - step, length - step) if reverse else (step, step - 1)
        with r.when(nonnegative(step - 1)), r.elements([inner]) as (i,):
            total, term = y[row, before, i], x[row, before if exclusive else here, i]
            term = term + lost[row, i] if lost else term
            result = r.let(_combined(op, total, term))
            if lost:
                r.store(lost, (row, i), rounding_error(total, term, result))
            r.store(y, (row, here, i), result)
        with r.otherwise(), r.elements([inner]) as (i,):
            first = const(_IDENTITIES[op], x.dtype) if exclusive else x[row, here, i]
            r.store(y, (row, here, i), first)
            if lost:
                r.store(lost, (row, i), 0)
    return r.finish()
