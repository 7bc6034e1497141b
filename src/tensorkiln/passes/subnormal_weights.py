"""Rounds to zero the subnormal weights and biases that stand beside ordinary ones.

Weight decay leaves them in a network's dead channels. Many CPUs take over a hundred cycles to
multiply by one, so that a single such layer can cost more than the rest of its model.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, Array
from tensorkiln.base.snapshot import drop_pages
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite

_LEAST_NORMAL = np.finfo(np.float32).smallest_normal
_LEAST_PEAK = 2.0**-60
"""A channel with no weight as large as this may be tiny on purpose, and is left as it is."""
_CHUNK = 1 << 15
_LAYER = op("conv matmul", anything("x"), constant("w"))


def zero_subnormal_weights(graph: Graph) -> Graph:
    biased = _LAYER.named("layer") + constant("bias")
    return rewrite(graph, [Rule(_LAYER, _in_weights), Rule(biased, _in_bias)])


def _in_weights(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
    layer = result.node
    assert layer
    summed = tuple(range(1, w.rank)) if layer.op.name == "conv" else (w.rank - 2,)
    if (zeroed := _zeroed(w, summed)) is None:
        return None
    return b.apply(layer.op, x, b.constant(zeroed), **layer.attributes)


def _in_bias(b: Rewriting, result: Value, layer: Value, bias: Value, **_: Value) -> Value | None:
    """A dead channel's result is its bias, which the next operators would multiply."""
    zeroed = _zeroed(bias, tuple(range(bias.rank)))
    return None if zeroed is None else b.apply("add", layer, b.constant(zeroed))


def _zeroed(value: Value, axes: tuple[int, ...]) -> Array | None:
    """Zeroes each subnormal that has a large number along these axes. None means there is none."""
    assert value.data is not None
    if value.dtype is not FLOAT32 or not _has_subnormals(value.data):
        return None
    sizes = np.abs(value.data)
    is_lost = (
        (sizes > 0) & (sizes < _LEAST_NORMAL) & (sizes.max(axes, keepdims=True) >= _LEAST_PEAK)
    )
    return np.where(is_lost, 0, value.data) if is_lost.any() else None


def _has_subnormals(weights: Array) -> bool:
    """Looks a chunk at a time, and leaves none of a mapped file resident."""
    chunks = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK)
    # Doubling drops the sign. Less one, a zero is the largest pattern and subnormals the least.
    found = any((np.asarray(x).view(np.uint32) * 2 - 1).min() < (1 << 24) - 1 for x in chunks)
    drop_pages([weights])
    return found
