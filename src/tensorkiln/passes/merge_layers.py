"""Merges a dense layer into the 1x1 convolution that reads it, where one product is less work.

Transformers for images project their tokens, and then turn them into a map for a convolutional
head. Like any reordered sum, merging the two changes rounding.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, matches, op
from tensorkiln.ir.index import replaced
from tensorkiln.passes.fold_scales import is_moderate
from tensorkiln.passes.late_upsampling import is_pointwise
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_DENSE = op("matmul", anything("x"), constant("first")).named("product")
_TURNED = op("transpose", (_DENSE | (_DENSE + constant("bias"))).named("rows")).named("turned")
_LAYERS = op("conv", (_TURNED | op("reshape", _TURNED)).named("image"), constant("second"))


def merge_layers(graph: Graph) -> Graph:
    convolved = (node.outputs[0] for node in graph.nodes if node.op.name == "conv")
    if not any(any(matches(_LAYERS, value)) for value in convolved):
        return graph
    return rewrite(graph, [Rule(_LAYERS, _merged)])


def _merged(
    b: Rewriting,
    result: Value,
    x: Value,
    first: Value,
    second: Value,
    image: Value,
    turned: Value,
    bias: Value | None = None,
    **between: Value,
) -> Value | None:
    conv, transpose, product = result.node, turned.node, between["product"].node
    assert conv and transpose and product and first.data is not None and second.data is not None
    order = transpose.attributes["order"]
    if x.dtype is not FLOAT32 or first.rank != 2 or x.rank < 3 or not is_pointwise(conv):
        return None
    if x.rank != turned.rank or order[1] != x.rank - 1 or image.shape[:2] != turned.shape[:2]:
        return None
    (inputs, middle), outputs = first.data.shape, len(second.data)
    if inputs * outputs >= middle * (inputs + outputs) or (bias and bias.shape != (middle,)):
        return None
    if any(map(b.is_shared, (image, turned, *between.values()))):
        return None
    if not all(is_moderate(each) for each in (first, second, bias) if each):
        return None
    b.absorb(product)
    mixing = second.data.reshape(outputs, middle).astype(np.float64)
    pixel = (1,) * (image.rank - 2)
    weights = b.constant((mixing @ first.data.T).reshape(outputs, inputs, *pixel), FLOAT32)
    source = b.apply("transpose", x, order=order)
    if image is not turned:
        source = b.apply("reshape", source, shape=replaced(image.shape, 1, inputs))
    merged = b.apply("conv", source, weights, **conv.attributes)
    if bias is None or bias.data is None:
        return merged
    return b.apply("add", merged, b.constant((mixing @ bias.data).reshape(-1, *pixel), FLOAT32))
