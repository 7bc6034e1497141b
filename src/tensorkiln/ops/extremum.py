"""Defines operators that find where the greatest or least element is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensorkiln.base.dtypes import INT64, DType
from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import Expr, all_of, const, from_index, guard, in_range, select, to_index
from tensorkiln.ir.index import ravel, unravel
from tensorkiln.ir.tensor import REDUCERS, Indices, Reducer, Tensor, compute, reduce_tuple
from tensorkiln.ops.reduction import along
from tensorkiln.ops.window import Window


def _position_reducer(op: str, last: bool) -> Reducer:
    """Makes a reducer that picks the best of (value, position) pairs.

    NaN beats every number, as it does in `max` and `min`.
    """

    def identity(dtypes: Sequence[DType]) -> list[Expr]:
        return [*REDUCERS[op].identity(dtypes), const(-1 if last else INT64.highest, INT64)]

    def beats(a: Expr, b: Expr) -> Expr:
        further = a > b if op == "max" else a < b
        return further | (~a.equal(a) & b.equal(b)) if a.dtype.is_float else further

    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        wins_tie = a[1] > b[1] if last else a[1] < b[1]
        wins = beats(a[0], b[0]) | (wins_tie & ~beats(b[0], a[0]))
        return [select(wins, own, other) for own, other in zip(a, b, strict=True)]

    return Reducer(f"{'last' if last else 'first'}_arg{op}", identity, combine)


_POSITION_REDUCERS = {
    (op, last): _position_reducer(op, last) for op in ("max", "min") for last in (False, True)
}


def _has_candidates(x: Tensor, *, axis: int, op: str, last: bool) -> Iterator[Requirement]:
    yield at_least(x.shape[axis], 1, f"an empty axis has no {op}imum")


@operator(Kind.REDUCTION, requirements=_has_candidates)
def arg_extremum(x: Tensor, *, axis: int, op: str, last: bool) -> Tensor:
    """Finds the position of the greatest or least element along an axis.

    `op` is `max` or `min`, and `last` settles ties. The axis stays, with size 1.
    """
    _, position = reduce_tuple(
        "best",
        along(x.shape, [axis], [1]),
        [x.shape[axis]],
        lambda i, k: [x[along(i, [axis], k)], from_index(k[0])],
        _POSITION_REDUCERS[op, last],
    )
    return compute(f"arg{op}", position.shape, lambda i: position[i])


def _poolable(x: Tensor, *, column_major: bool, **window: Any) -> Iterator[Requirement]:
    return Window(**window).requirements(x, fewest_places=0)


@operator(Kind.REDUCTION, requirements=_poolable)
def pool_argmax(x: Tensor, *, column_major: bool, **attributes: Any) -> Tensor:
    """Finds each window's first maximum in the flattened input, or -1 if it is all padding.

    `column_major` flattens the spatial axes in reverse. The other attributes are `Window`'s.
    """
    window, reducer = Window(**attributes), _POSITION_REDUCERS["max", False]
    lowest, nowhere = reducer.identity([x.dtype])
    spatial = x.shape[2:]

    def candidate(i: Indices, k: Indices) -> list[Expr]:
        at = [tap - pad for tap, pad in zip(window.tap(i[2:], k), window.before, strict=True)]
        inside = all_of(map(in_range, at, spatial))
        position = select(inside, from_index(ravel(at, spatial)), nowhere)
        return [guard(inside, x[(*i[:2], *at)], lowest), position]

    shape = (*x.shape[:2], *window.output_shape(x))
    _, best = reduce_tuple("best", shape, window.size, candidate, reducer)

    def flattened(i: Indices) -> Expr:
        within = to_index(best[i])
        if column_major:
            within = ravel(unravel(within, spatial)[::-1], spatial[::-1])
        start = ravel((*i[:2], *[0] * len(spatial)), x.shape)
        return select(best[i].equal(nowhere), -1, from_index(start + within))

    return compute("pool_argmax", shape, flattened)
