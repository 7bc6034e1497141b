"""Computes determinants."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.base.dtypes import FLOAT64
from tensorkiln.graph.operator import Kind, Requirement, equal, operator
from tensorkiln.ir.expr import call, cast, const, select
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Tensor


def _is_square(x: Tensor) -> Iterator[Requirement]:
    rows, columns = x.shape[-2:]
    yield equal(rows, columns, "a matrix of ", rows, " by ", columns, " is not square")


@operator(Kind.OPAQUE, requirements=_is_square)
def determinant(x: Tensor) -> tuple[Tensor, ...]:
    """Computes determinants by Gaussian elimination with partial pivoting.

    It works in float64, for the range of the product.
    """
    r, n = RoutineBuilder("determinant"), x.shape[-1]
    y = r.output(x.shape[:-2], x.dtype)
    with r.rows(y.shape, n * n * n) as matrix:
        a, result = r.scratch([n, n], FLOAT64), r.cell(const(1, FLOAT64))
        with r.elements([n, n]) as i:
            r.store(a, i, cast(x[matrix + i], FLOAT64))
        with r.loop(n) as k:
            best = r.cell(k)
            with r.loop(n - 1 - k) as below:
                rival = a[k + 1 + below, k]
                with r.when(
                    (call("abs", rival) > call("abs", a[best.index, k])) | ~rival.equal(rival)
                ):
                    best.set(k + 1 + below)
            row = r.index(best.value)
            with r.elements([n - k]) as (j,):
                displaced = r.let(a[k, k + j])
                r.store(a, (k, k + j), a[row, k + j])
                r.store(a, (row, k + j), displaced)
            pivot = r.let(a[k, k])
            result.set(result.value * select(best.value.equal(k), pivot, -pivot))
            with r.when(~pivot.equal(0)), r.loop(n - 1 - k) as below:
                factor = r.let(a[k + 1 + below, k] / pivot)
                with r.elements([n - 1 - k]) as (j,):
                    at = (k + 1 + below, k + 1 + j)
                    r.store(a, at, a[at] - factor * a[k, at[1]])
        r.store(y, matrix, cast(result.value, x.dtype))
    return r.finish()
