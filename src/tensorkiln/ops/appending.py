"""Defines the operators that add rows to the end of a cache."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import Expr, guard, in_range, nonnegative, to_index
from tensorkiln.ir.index import Index, Shape, ceil_div, minimum, replaced
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import PARALLEL, UNROLLED, VECTORISED
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Indices, Tensor, compute, inlined
from tensorkiln.ops.scatter import same_shape

_TASK_ROWS = 32
"""The new rows that a thread takes at a time. A single token so wakes no other thread."""
_LANES = 16


def _fits(
    past: Tensor, new: Tensor, *starts: Tensor, axis: int, shape: Shape, **_: object
) -> Iterator[Requirement]:
    for what, x in (("the past", past), ("the new rows", new)):
        yield from same_shape(what, x.shape, replaced(shape, axis, x.shape[axis]))
        have, rows = x.shape[axis], shape[axis]
        yield at_least(rows, have, "a cache of ", rows, " rows cannot hold ", have)
    for each in starts:
        yield from same_shape("the starts", each.shape, shape[:1])


def _appended(past: Tensor, new: Tensor, *starts: Tensor, axis: int, shape: Shape) -> Tensor:
    def element(i: Indices) -> Expr:
        start = to_index(starts[0][i[0]]) if starts else past.shape[axis]
        offset = i[axis] - start
        later = guard(in_range(offset, new.shape[axis]), new[replaced(i, axis, offset)], 0)
        return guard(nonnegative(-1 - offset) & in_range(i[axis], past.shape[axis]), past[i], later)

    return compute("append", shape, element)


@operator(Kind.INJECTIVE, requirements=_fits)
def append(
    past: Tensor, new: Tensor, *starts: Tensor, axis: int, shape: Shape, kept: Index
) -> Tensor:
    """Returns the rows of `past` before a start, then those of `new`, and then zeros.

    `starts` has a start for each position on the first axis. Without it, all of `past` is kept.
    `kept` is the least of the starts.
    """
    return _appended(past, new, *starts, axis=axis, shape=shape)


def _write_rows(
    past: Tensor, new: Tensor, *starts: Tensor, axis: int, shape: Shape, kept: Index, layout: str
) -> Tensor:
    r, length = RoutineBuilder("append"), new.shape[axis]
    y, last = r.output(shape, new.dtype), len(shape) - 1
    is_dense = Layout.parse(layout).parts[-1][0] == last

    def write(batch: Indices, first: Index, count: Index, source: Index | None) -> None:
        """Fills `count` rows from `first` on, with those of `new` from `source` on or zeros."""
        with r.nest(replaced(shape, axis, count)[len(batch) : last]) as rest:
            outer = (*batch, *rest)

            def place(column: Index, start: Index) -> Indices:
                return replaced((*outer, column), axis, start + (*outer, column)[axis])

            def value(column: Index) -> Expr | int:
                return 0 if source is None else inlined(new[place(column, source)])

            width = count if axis == last else shape[last]
            with r.loop(ceil_div(width, _LANES)) as vector:
                column = vector * _LANES
                lanes = minimum(width - column, _LANES)
                if is_dense:
                    with r.loop(lanes, VECTORISED) as lane:
                        r.store(y, place(column + lane, first), value(column + lane))
                    return
                # The rows are still computed in vectors, and only stored element by element.
                held = r.local((_LANES,), y.dtype)
                with r.loop(lanes, VECTORISED) as lane:
                    r.store(held, lane, value(column + lane))
                with r.loop(lanes, UNROLLED) as lane:
                    r.store(y, place(column + lane, first), held[lane])

    with r.nest(shape[:1] if starts else ()) as batch:
        start = r.index(inlined(starts[0][batch])) if starts else past.shape[axis]
        with r.loop(ceil_div(length, _TASK_ROWS), PARALLEL) as task:
            done = task * _TASK_ROWS
            write(batch, start + done, minimum(length - done, _TASK_ROWS), done)
        if starts:
            write(batch, start + length, shape[axis] - start - length, None)
    return r.finish()[0]


@operator(Kind.INJECTIVE, requirements=_fits, in_place=_write_rows)
def grow(
    past: Tensor, new: Tensor, *starts: Tensor, axis: int, shape: Shape, kept: Index, layout: str
) -> Tensor:
    """Acts as `append` on a model's state, which lies in `layout` and is extended where it lies.

    `past` is an input that nothing else reads, and the result is an output. Checks before it must
    ensure that each start is within `past`, and leaves room for `new`.
    """
    return _appended(past, new, *starts, axis=axis, shape=shape)
