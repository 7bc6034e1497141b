"""Defines operators that put elements in order. NaN comes after every number, and equals itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from tensorkiln.base.dtypes import INT64
from tensorkiln.graph.operator import Kind, Requirement, at_least, operator
from tensorkiln.ir.expr import FALSE, TRUE, Expr, from_index, guard, nonnegative, select
from tensorkiln.ir.index import Index, minimum, replaced
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Tensor

Order: TypeAlias = Callable[[Index, Index], Expr]
"""Whether one item comes strictly before another. It may add statements."""


def is_less(a: Expr, b: Expr) -> Expr:
    return ~(a >= b) & a.equal(a) if a.dtype.is_float else a < b


def stably(less: Expr, greater: Expr, a: Index, b: Index) -> Expr:
    """Says whether item `a` comes first, given how its key compares with that of `b`."""
    return less | (~greater & nonnegative(b - a - 1))


def _sift(r: RoutineBuilder, heap: Tensor, size: Index, start: Index, precedes: Order) -> None:
    """Moves an item down a heap whose root is the last in order."""
    item, hole, sinking = r.index(heap[start]), r.cell(start), r.cell(TRUE)
    with r.repeat_while(sinking.value & (2 * hole.value + 1 < size)):
        left = r.index(2 * hole.value + 1)
        right = minimum(left + 1, size - 1)
        right_is_later = precedes(r.index(heap[left]), r.index(heap[right]))
        child = r.index(select(right_is_later, from_index(right), left))
        later = r.index(heap[child])
        sinking.set(precedes(item, later))
        with r.when(sinking.value):
            r.store(heap, hole.index, later)
            hole.set(child)
    r.store(heap, hole.index, item)


def sort_first(
    r: RoutineBuilder, items: Tensor, kept: Index, count: Index, precedes: Order
) -> None:
    """Leaves the first `kept` of the items 0 to `count` in order, in O(count log kept) steps."""
    with r.loop(kept) as i:
        r.store(items, i, i)
    with r.loop(kept // 2) as i:
        _sift(r, items, kept, kept // 2 - 1 - i, precedes)
    with r.when(nonnegative(kept - 1)):
        with r.loop(count - kept) as i, r.when(precedes(kept + i, r.index(items[0]))):
            r.store(items, 0, kept + i)
            _sift(r, items, kept, 0, precedes)
        with r.loop(kept - 1) as i:
            size, last = kept - 1 - i, r.let(items[0])
            r.store(items, 0, items[size])
            r.store(items, size, last)
            _sift(r, items, size, 0, precedes)


def _has_enough(x: Tensor, *, axis: int, k: Index, largest: bool) -> Iterator[Requirement]:
    yield at_least(x.shape[axis], k, "k is ", k, ", but the axis has size ", x.shape[axis])


@operator(Kind.OPAQUE, requirements=_has_enough)
def top_k(x: Tensor, *, axis: int, k: Index, largest: bool) -> tuple[Tensor, ...]:
    """Returns the `k` largest or smallest values in order, and their positions.

    Of equal values the earlier comes first.
    """
    r, shape = RoutineBuilder("top_k"), replaced(x.shape, axis, k)
    values, positions = r.output(shape, x.dtype), r.output(shape, INT64)
    with r.rows(replaced(x.shape, axis, 1), 4 * x.shape[axis]) as row:

        def precedes(a: Index, b: Index) -> Expr:
            first, second = (x[replaced(row, axis, i)] for i in ((b, a) if largest else (a, b)))
            return stably(is_less(first, second), is_less(second, first), a, b)

        best = r.scratch([k], INT64)
        sort_first(r, best, k, x.shape[axis], precedes)
        with r.loop(k) as place:
            position = r.index(best[place])
            r.store(positions, replaced(row, axis, place), position)
            r.store(values, replaced(row, axis, place), x[replaced(row, axis, position)])
    return r.finish()


def _compare_rows(r: RoutineBuilder, x: Tensor, a: Index, b: Index) -> tuple[Expr, Expr]:
    """Says whether row `a` is less than row `b`, and whether it is greater, as in a dictionary."""
    less, greater, column = r.cell(FALSE), r.cell(FALSE), r.cell(0)
    with r.repeat_while(~(less.value | greater.value) & (column.value < x.shape[1])):
        first, second = x[a, column.index], x[b, column.index]
        less.set(is_less(first, second))
        greater.set(is_less(second, first))
        column.set(column.value + 1)
    return less.value, greater.value


@operator(Kind.OPAQUE)
def unique(x: Tensor, *, ascending: bool) -> tuple[Tensor, ...]:
    """Groups the equal rows of a matrix, in ascending order or else in order of appearance.

    Gives the number of groups, each row's group, and each group's first row and size. Those two
    have room for a group for every row.
    """
    r, rows = RoutineBuilder("unique"), x.shape[0]
    count = r.output((), INT64)
    groups, firsts, sizes = (r.output([rows], INT64) for _ in range(3))
    order, leaders = r.scratch([rows], INT64), r.scratch([rows], INT64)
    sort_first(r, order, rows, rows, lambda a, b: stably(*_compare_rows(r, x, a, b), a, b))

    leader = r.cell(guard(nonnegative(rows - 1), order[0], 0))
    with r.loop(rows) as place:
        row = r.index(order[place])
        with r.when(_compare_rows(r, x, r.index(leader.value), row)[0]):
            leader.set(row)
        r.store(leaders, row, leader.value)

    # In either order, a group's leader comes before its other rows.
    found = r.cell(0)
    with r.loop(rows) as place:
        row = r.index(order[place]) if ascending else place
        with r.when(leaders[row].equal(row)):
            r.store(groups, row, found.value)
            r.store(firsts, found.index, row)
            r.store(sizes, found.index, 1)
            found.set(found.value + 1)
        with r.otherwise():
            group = r.index(groups[r.index(leaders[row])])
            r.store(groups, row, group)
            r.store(sizes, group, sizes[group] + 1)
    r.store(count, (), found.value)
    return r.finish()
