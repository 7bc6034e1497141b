"""Converts operators that sort or pick elements, and whose sizes mostly depend on their data."""

from __future__ import annotations

from tensorkiln.base.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_one_of, expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import Shape, minimum, product


def _first(b: OnnxBuilder, count: Value, items: Value) -> Value:
    (length,) = b.integers(count, "the count", least=0)
    return b.slice(items, {0: (0, 1, length)})


def _true_positions(b: OnnxBuilder, x: Value) -> Value:
    return _first(b, *b.apply_all("true_positions", b.reshape(b.cast(x, BOOL), (x.size,))))


def _coordinates(b: OnnxBuilder, positions: Value, shape: Shape) -> Value:
    """Turns row-major positions in a shape into a row of coordinates for each axis."""
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    steps, extents = (b.sizes(column, (len(shape), 1)) for column in (strides, shape))
    row = b.reshape(positions, (1, positions.size))
    return row if len(shape) == 1 else b.apply("rem", b.apply("div", row, steps), extents)


@converter("NonZero")
def non_zero(b: OnnxBuilder, x: Value) -> Value:
    return _coordinates(b, _true_positions(b, x), x.shape)


@converter("Compress")
def compress(b: OnnxBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    axis, flags = axis_of(axis, x.rank), b.reshape(condition, (condition.size,))
    flags = b.slice(flags, {0: (0, 1, minimum(flags.size, x.shape[axis]))})
    return b.apply("gather", x, _true_positions(b, flags), axis=axis)


@converter("Unique")
def unique(b: OnnxBuilder, x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    axis = axis_of(axis, x.rank)
    slices = b.transpose(x, [axis, *(other for other in range(x.rank) if other != axis)])
    rows = b.reshape(slices, (slices.shape[0], product(slices.shape[1:])))
    count, groups, firsts, sizes = b.apply_all("unique", rows, ascending=bool(sorted))
    firsts, sizes = _first(b, count, firsts), _first(b, count, sizes)
    return [b.apply("gather", x, firsts, axis=axis), firsts, groups, sizes]


@converter("TopK")
def top_k_1(b: OnnxBuilder, x: Value, *, k: int, axis: int) -> tuple[Value, ...]:
    return top_k(b, x, b.constant(k, INT64), axis=axis)


@converter("TopK", since=10)
def top_k(
    b: OnnxBuilder, x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    """Converts TopK, and always sorts: without `sorted` any order will do."""
    (count,) = b.integers(b.scalar(k, "k"), "k", least=0)
    return b.apply_all("top_k", x, axis=axis_of(axis, x.rank), k=count, largest=bool(largest))


@converter("NonMaxSuppression")
def non_max_suppression(
    b: OnnxBuilder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    expect_one_of(center_point_box, "center_point_box", 0, 1)
    expect_rank(scores, "the scores", 3)

    def given(operand: Value | None, what: str) -> Value | None:
        return b.scalar(operand, what) if operand and operand.size != 0 else None

    limits = [
        given(most, "max_output_boxes_per_class") or b.constant(0, INT64),
        given(iou_threshold, "iou_threshold") or b.constant(0, FLOAT32),
        *filter(None, [given(score_threshold, "score_threshold")]),
    ]
    chosen = b.apply_all(
        "suppress_overlaps", boxes, scores, *limits, centred=bool(center_point_box)
    )
    return b.transpose(_coordinates(b, _first(b, *chosen), scores.shape), (1, 0))
