"""Stores large float32 constants as float16, where `-precision=fast` allows it and they fit."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT16, FLOAT32, Array
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.ir.index import high
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_FEWEST_WEIGHTS, _FEWEST_ENTRIES = 1 << 14, 1 << 18
"""Halving a table saves only memory, so a smaller one is not worth its error."""
_LEAST_PEAK, _LARGEST = 2.0**-10, float(np.finfo(np.float16).max)
"""With its peak between these, a row loses nothing to overflow and next to nothing to underflow."""


def half_tables(graph: Graph) -> Graph:
    """Halves the tables, such as embeddings, whose rows are gathered."""
    return rewrite(graph, [Rule(op("gather", constant("table"), anything("rows")), _half_table)])


def half_weights(graph: Graph) -> Graph:
    """Halves the weights of products, whose kernels widen them again."""
    layer = op("conv matmul", anything("x"), constant("w"))
    return rewrite(graph, [Rule(layer, _half_layer)])


def _half_table(b: Rewriting, result: Value, table: Value, rows: Value) -> Value | None:
    assert result.node
    is_table = table.rank == 2 and result.node.attributes["axis"] == 0
    if (
        not is_table
        or not _is_large(table, _FEWEST_ENTRIES)
        or not _fits(_peaks(table, (1,))).all()
    ):
        return None
    half = b.apply("cast", table, to=FLOAT16)
    return b.apply("cast", b.apply("gather", half, rows, axis=0), to=FLOAT32)


def _half_layer(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
    """Scales any channel that float16 cannot hold by a power of two, and its result back."""
    layer = result.node
    assert layer
    is_conv = layer.op.name == "conv"
    summed = tuple(range(1, w.rank)) if is_conv else (w.rank - 2,)
    if not _is_large(w, _FEWEST_WEIGHTS) or not np.isfinite(peaks := _peaks(w, summed)).all():
        return None
    scales = np.where(_fits(peaks), 1, np.ldexp(np.float32(0.5), np.frexp(peaks)[1]))
    if is_scaled := (scales != 1).any():
        w = b.apply("div", w, b.constant(scales))
    widened = b.apply("cast", b.apply("cast", w, to=FLOAT16), to=FLOAT32)
    y = b.apply(layer.op, x, widened, **layer.attributes)
    return b.apply("mul", y, b.constant(scales[..., 0] if is_conv else scales)) if is_scaled else y


def _is_large(value: Value, fewest: int) -> bool:
    return value.dtype is FLOAT32 and high(value.size) >= fewest


def _peaks(value: Value, axes: tuple[int, ...]) -> Array:
    assert value.data is not None
    return np.asarray(
        np.maximum(value.data.max(axes, keepdims=True), -value.data.min(axes, keepdims=True))
    )


def _fits(peaks: Array) -> Array:
    return np.asarray((peaks == 0) | ((peaks >= _LEAST_PEAK) & (peaks <= _LARGEST)))
