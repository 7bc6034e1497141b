"""Folds a constant scale for each output channel into the weights before it.

Batch normalisation reaches the graph as such a scale and a shift, so this is what removes it.
Unlike `simplify`, it changes rounding, as any reordered sum does.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, FLOAT64
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_LEAST_SCALE, _LARGEST = 2.0**-60, 2.0**20
_MOST_COPIED_BYTES = 1 << 30
"""Folding copies the weights. In a larger model the scales stay, as cheap epilogues."""
_LAYER = op("conv matmul", anything("x"), constant("w")).named("layer")
_BIASED = (_LAYER + constant("bias")).named("biased")


def fold_scales(graph: Graph) -> Graph:
    constants = {x for node in graph.nodes for x in node.inputs if x.data is not None}
    size = sum(x.data.nbytes for x in constants if x.data is not None)
    return rewrite(graph, RULES) if size <= _MOST_COPIED_BYTES else graph


def _is_per_channel(factor: Value, layer: Value) -> bool:
    axis = 1 if layer.producer("conv") else layer.rank - 1
    shape = (1,) * (layer.rank - factor.rank) + factor.shape
    if factor.rank > layer.rank or factor.data is None or factor.dtype not in (FLOAT32, FLOAT64):
        return False
    others_are_one = all(extent == 1 for other, extent in enumerate(shape) if other != axis)
    return others_are_one and shape[axis] in (1, layer.shape[axis]) and is_moderate(factor, least=0)


def is_moderate(constant: Value, least: float = _LEAST_SCALE) -> bool:
    """Says whether a constant is safe to apply earlier.

    It is if that cannot overflow, underflow, or undo a deliberate rounding.
    """
    if constant.data is None:
        return False
    sizes = np.abs(constant.data[constant.data != 0])
    return bool(((sizes > least) & (sizes < _LARGEST)).all())


@rule(RULES, _LAYER * constant("scale"))
@rule(RULES, _BIASED * constant("scale"))
def scale_into_weights(
    b: Rewriting,
    result: Value,
    x: Value,
    w: Value,
    layer: Value,
    scale: Value,
    bias: Value | None = None,
    biased: Value | None = None,
) -> Value | None:
    if b.is_shared(layer) or (biased and b.is_shared(biased)) or not _is_per_channel(scale, layer):
        return None
    if not is_moderate(scale):
        return None
    assert layer.node
    b.absorb(layer.node)
    shape = (scale.size, *[1] * (w.rank - 1)) if layer.producer("conv") else (scale.size,)
    weights = b.apply("mul", w, b.apply("reshape", scale, shape=shape))
    scaled = b.apply(layer.node.op, x, weights, **layer.node.attributes)
    return b.apply("add", scaled, b.apply("mul", bias, scale)) if bias else scaled


@rule(RULES, _BIASED + constant("shift"))
def shift_into_bias(
    b: Rewriting, result: Value, layer: Value, bias: Value, biased: Value, shift: Value, **_: Value
) -> Value | None:
    if b.is_shared(biased) or not (_is_per_channel(shift, layer) and _is_per_channel(bias, layer)):
        return None
    return b.apply("add", layer, b.apply("add", bias, shift))
