"""Has a language model compute its logits for the last position only."""

from __future__ import annotations

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.ir import Graph
from tensorkiln.passes.early_slices import RowRange, early_slices, has_rows, slice_rows
from tensorkiln.passes.rewrite import Rewriting


def last_logits(graph: Graph, name: str) -> Graph:
    """Cuts the output `name` down to its last row, in float32."""
    b, position = Rewriting(()), graph.output_names.index(name)
    outputs = list(b.rebuild(graph).outputs)
    logits = outputs[position]
    if has_rows(logits):
        logits = slice_rows(b, logits, RowRange(logits.shape[-2] - 1, 1))
    # NumPy's float16 takes many times as long to choose a token from.
    outputs[position] = logits if logits.dtype == FLOAT32 else b.apply("cast", logits, to=FLOAT32)
    return early_slices(b.finish(outputs, graph.output_names))
