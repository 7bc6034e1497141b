"""Takes the rounding of a product's rows out of it, where that lets it be fused or shared.

It then happens in the kernel of the normalisation before it, or once for all the products of one
input. Other products round their own rows, while those are in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.base.dtypes import FLOAT32, INT16
from tensorkiln.graph.encoding import constants_behind
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.pattern import anything, op
from tensorkiln.ir.index import high
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_LEAST_SIDE = 64
"""Rounding pays for itself on any CPU in a product whose weights have sides this long."""
_LONGEST_NORMALISATION = 6
"""At most so many elementwise steps follow its last reduction."""


def round_early(graph: Graph) -> Graph:
    chosen = set(_early_products(graph))

    def split(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
        if b.original not in chosen:
            return None
        return b.apply("rounded_matmul", b.apply("round_rows", x), w)

    return rewrite(graph, [Rule(op("matmul", anything("x"), anything("w")), split)])


def _early_products(graph: Graph) -> Iterator[Node]:
    for x, readers in graph.users().items():
        products = [node for node in readers if _is_dense_layer(node) and node.inputs[0] is x]
        is_only_use = products == readers and x not in graph.outputs
        if len(products) > 1 or (is_only_use and _is_normalised(x, _LONGEST_NORMALISATION)):
            yield from products
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _early_products(subgraph)


def _is_dense_layer(node: Node) -> bool:
    if node.op.name != "matmul":
        return False
    x, w = node.inputs
    return (
        w.dtype is FLOAT32
        and w.rank == 2
        and all(isinstance(side, int) and side >= _LEAST_SIDE for side in w.shape)
        and x.shape[-1] == w.shape[0]
        and sum(high(x.type.bytes) for x in constants_behind([w]) or ())
        >= INT16.size * high(w.size)
    )


def _is_normalised(value: Value, steps: int) -> bool:
    """Says whether a few elementwise steps compute it from a reduction along its rows."""
    if not (node := value.node):
        return False
    if node.op.name == "reduce":
        return bool(node.attributes["axes"] == (value.rank - 1,))
    is_step = steps > 0 and node.op.kind is Kind.ELEMENTWISE
    return is_step and any(_is_normalised(x, steps - 1) for x in node.inputs)
