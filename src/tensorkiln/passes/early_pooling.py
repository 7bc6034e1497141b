"""Averages before a 1x1 convolution in place of after it, so that it has fewer pixels.

One mixes pixels and the other channels, both linearly, so they commute. Like any reordered sum,
this changes rounding.
"""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.passes.late_upsampling import is_pointwise
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_LAYER = op("conv", anything("x"), constant("w")).named("layer")


def early_pooling(graph: Graph) -> Graph:
    has_sums = any(x.op.name == "pool" and x.attributes["op"] == "add" for x in graph.nodes)
    return rewrite(graph, RULES) if has_sums else graph


@rule(RULES, op("pool", _LAYER | (_LAYER + constant("bias")).named("biased")))
def pool_first(
    b: Rewriting,
    result: Value,
    x: Value,
    w: Value,
    layer: Value,
    bias: Value | None = None,
    biased: Value | None = None,
) -> Value | None:
    pool, conv = result.node, layer.node
    assert pool and conv
    window, own = pool.attributes, conv.attributes
    shrinks = window["op"] == "add" and math.prod(window["strides"]) > 1
    if not shrinks or not is_pointwise(conv) or x.dtype is not FLOAT32 or b.is_shared(layer):
        return None
    if biased and bias:
        # A bias counts once for each pixel of a window, and a window on the border has fewer.
        is_flat = set(bias.shape[max(bias.rank - (x.rank - 2), 0) :]) <= {1}
        if b.is_shared(biased) or not is_flat or {*window["before"], *window["after"]} != {0}:
            return None
    b.absorb(conv)
    moved = b.apply("conv", b.apply("pool", x, **window), w, **own)
    return b.apply("add", moved, b.apply("mul", bias, math.prod(window["size"]))) if bias else moved
