"""Running totals."""

from __future__ import annotations

import math

from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, call, const, nonnegative, select
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Tensor

_IDENTITIES = {"add": 0, "mul": 1, "logaddexp": -math.inf}


def _combined(op: str, a: Expr, b: Expr) -> Expr:
    if op != "logaddexp":
        return call(op, a, b)
    gap = select(a.equal(b), 0, call("abs", a - b))  # Equal infinities have no difference.
    return call("max", a, b) + call("log1p", call("exp", -gap))


@operator(Kind.OPAQUE)
def cumulate(x: Tensor, *, op: str, exclusive: bool, reverse: bool) -> tuple[Tensor, ...]:
    """Runs along the middle one of three axes. `op` is `add`, `mul` or `logaddexp`."""
    outer, length, inner = x.shape
    r = RoutineBuilder("cumulate")
    y = r.output(x.shape, x.dtype)
    with r.rows([outer], length * inner) as (row,), r.loop(length) as step:
        here, before = (length - 1 - step, length - step) if reverse else (step, step - 1)
        with r.when(nonnegative(step - 1)), r.elements([inner]) as (i,):
            term = x[row, before if exclusive else here, i]
            r.store(y, (row, here, i), _combined(op, y[row, before, i], term))
        with r.otherwise(), r.elements([inner]) as (i,):
            first = const(_IDENTITIES[op], x.dtype) if exclusive else x[row, here, i]
            r.store(y, (row, here, i), first)
    return r.finish()
