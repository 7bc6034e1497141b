"""Defines operators that pick items.

Each gives a count, and a list with room for the most it can be.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.base.dtypes import INT64
from tensorkiln.graph.operator import Kind, Requirement, operator
from tensorkiln.ir.expr import TRUE, Expr, call, cast, to_index
from tensorkiln.ir.index import Index
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.scatter import same_shape
from tensorkiln.ops.sorting import is_less, sort_first, stably


@operator(Kind.OPAQUE)
def true_positions(mask: Tensor) -> tuple[Tensor, ...]:
    """Finds where a vector is true."""
    r = RoutineBuilder("true_positions")
    count, positions, found = r.output((), INT64), r.output(mask.shape, INT64), r.cell(0)
    with r.loop(mask.shape[0]) as i:
        # A branch here would be as hard to predict as the data.
        r.store(positions, found.index, i)
        found.set(found.value + cast(mask[i], INT64))
    r.store(count, (), found.value)
    return r.finish()


def _sides(boxes: Tensor, batch: Index, box: Index, centred: bool) -> list[tuple[Expr, Expr]]:
    """Returns a box's two ends along each of its axes."""
    pairs = [(boxes[batch, box, axis], boxes[batch, box, axis + 2]) for axis in range(2)]
    if centred:
        return [(centre - size / 2, centre + size / 2) for centre, size in pairs]
    return [(call("min", *ends), call("max", *ends)) for ends in pairs]


def _overlap(a: list[tuple[Expr, Expr]], b: list[tuple[Expr, Expr]]) -> Expr:
    """Returns intersection over union.

    It is 0 or NaN, and so above no threshold, for an empty box.
    """
    height, width = (
        call("max", call("min", p[1], q[1]) - call("max", p[0], q[0]), 0)
        for p, q in zip(a, b, strict=True)
    )
    first, second = ((y[1] - y[0]) * (x[1] - x[0]) for y, x in (a, b))
    return height * width / (first + second - height * width)


def _scored(boxes: Tensor, scores: Tensor, *limits: Tensor, centred: bool) -> Iterator[Requirement]:
    return same_shape("the boxes", boxes.shape, (scores.shape[0], scores.shape[2], 4))


@operator(Kind.OPAQUE, requirements=_scored)
def suppress_overlaps(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    most_overlap: Tensor,
    threshold: Tensor | None = None,
    *,
    centred: bool,
) -> tuple[Tensor, ...]:
    """For each batch and class, takes boxes by falling score unless they overlap one taken before.

    The list holds row-major positions in `scores`.
    """
    r, (batches, classes, length) = RoutineBuilder("suppress_overlaps"), scores.shape
    count, chosen = r.output((), INT64), r.output([batches * classes * length], INT64)
    counts, kept = r.scratch([batches, classes], INT64), r.scratch(scores.shape, INT64)
    with r.rows([batches, classes], 16 * length) as row:
        candidates, order = r.scratch([length], INT64), r.scratch([length], INT64)
        found = r.cell(0)
        with (
            r.loop(length) as box,
            r.when(scores[(*row, box)] > threshold[()] if threshold else TRUE),
        ):
            r.store(candidates, found.index, box)
            found.set(found.value + 1)
        total = r.index(found.value)

        def precedes(a: Index, b: Index) -> Expr:
            first, second = (scores[(*row, to_index(candidates[i]))] for i in (a, b))
            return stably(is_less(second, first), is_less(first, second), a, b)

        sort_first(r, order, total, total, precedes)
        place, taken = r.cell(0), r.cell(0)
        with r.repeat_while((place.value < total) & (taken.value < most[()])):
            box = r.index(candidates[to_index(order[place.index])])
            rival, is_clear = r.cell(0), r.cell(TRUE)
            with r.repeat_while(is_clear.value & (rival.value < taken.value)):
                other = r.index(kept[(*row, rival.index)])
                overlap = _overlap(*(_sides(boxes, row[0], i, centred) for i in (box, other)))
                is_clear.set(~(overlap > most_overlap[()]))
                rival.set(rival.value + 1)
            with r.when(is_clear.value):
                r.store(kept, (*row, taken.index), box)
                taken.set(taken.value + 1)
            place.set(place.value + 1)
        r.store(counts, row, taken.value)

    listed = r.cell(0)
    with r.nest([batches, classes]) as row, r.loop(r.index(counts[row])) as i:
        r.store(chosen, listed.index, kept[(*row, i)] + (row[0] * classes + row[1]) * length)
        listed.set(listed.value + 1)
    r.store(count, (), listed.value)
    return r.finish()
