"""Stores large float32 constants as float16, where `-precision=fast` allows it and they fit."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT16, FLOAT32
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_FEWEST_ELEMENTS = 1 << 14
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
    if not is_table or not (half := _halved(b, table, (1,))):
        return None
    return b.apply("cast", b.apply("gather", half, rows, axis=0), to=FLOAT32)


def _half_layer(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
    assert result.node
    summed = tuple(range(1, w.rank)) if result.node.op.name == "conv" else (w.rank - 2,)
    if not (half := _halved(b, w, summed)):
        return None
    return b.apply(result.node.op, x, b.apply("cast", half, to=FLOAT32), **result.node.attributes)


def _halved(b: Rewriting, value: Value, axes: tuple[int, ...]) -> Value | None:
    """Returns a large constant as float16, if each of its slices along these axes fits."""
    data = value.data
    if data is None or value.dtype is not FLOAT32 or data.size < _FEWEST_ELEMENTS:
        return None
    peaks = np.maximum(data.max(axes), -data.min(axes))
    if not np.all((peaks == 0) | ((peaks >= _LEAST_PEAK) & (peaks <= _LARGEST))):
        return None
    return b.apply("cast", value, to=FLOAT16)
