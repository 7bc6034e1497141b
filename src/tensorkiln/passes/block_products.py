"""Has products with block-quantised weights round their rows, and multiply in integers."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, op, result_of
from tensorkiln.ir.index import low, product
from tensorkiln.ops.blocks import SHORTEST_BLOCK
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_PRODUCT = op("matmul", anything("x"), op("transpose", result_of("block_weights").named("w")))
_MOST_ROWS_IN_THREE_PASSES = 8
"""A few rows wait for memory. For more, three passes take longer than one in float32."""


def round_for_blocks(graph: Graph, widths: Collection[int], most_bits: int) -> Graph:
    """Rewrites the products whose codes have one of these widths.

    Rows keep the bits that the model asks for, up to `most_bits`. With 32 they are not rounded.
    """

    def in_integers(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
        assert w.node
        bits, block = w.node.attributes["bits"], w.node.attributes["block"]
        row_bits = min(w.node.attributes["row_bits"], most_bits)
        if bits not in widths or block < SHORTEST_BLOCK or row_bits == 32:
            return None
        if row_bits == 24 and low(product(x.shape[:-1])) > _MOST_ROWS_IN_THREE_PASSES:
            return None
        if any(each.data is None for each in w.node.inputs) or x.shape[-1] != w.shape[1]:
            return None
        return b.apply("block_matmul", x, *w.node.inputs, bits=bits, block=block, row_bits=row_bits)

    return (
        rewrite(graph, [Rule(_PRODUCT, in_integers)])
        if graph.has_operator("block_weights")
        else graph
    )
