"""Makes layers of maximum and average pooling, over a window or over the whole image."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.graph.ir import Value
from tensorkiln.offload import Match, Pattern, constant, op
from tensorkiln.offload.acl.layers import AclLayer, LayerKind, LayerWindow, Unsuitable
from tensorkiln.offload.acl.operands import (
    coded,
    dequantised,
    floats,
    one_number,
    operand,
    quantised,
    require_float,
    require_shape,
    window_of,
)

_MOST_RESCALING = 2**12
"""The library rescales a code and its zero point apart, which loses accuracy and then overflows."""


def _pooled(reducer: str, x: Pattern) -> Pattern:
    def is_pooling(value: Value) -> bool:
        node = value.producer("pool", "reduce")
        if node is None or node.attributes["op"] != reducer:
            return False
        return node.op.name == "pool" or (value.rank == 4 and {*node.attributes["axes"]} <= {2, 3})

    return Pattern(alternatives=(op("pool reduce", x),), name="pooled", accepts=is_pooling)


def _average(x: Pattern) -> Pattern:
    sums = _pooled("add", x)
    return (sums / constant("divisors")) | (sums * constant("reciprocal"))


# Only a global maximum is between codes: `integer_layers` lets the others pool the codes.
MAXIMUM = _pooled("max", floats("x")) | quantised(_pooled("max", dequantised("x")))
AVERAGE = _average(floats("x")) | quantised(_average(dequantised("x")))


def maximum(match: Match) -> AclLayer:
    return _pooling(LayerKind.MAX_POOL, match)


def average(match: Match) -> AclLayer:
    """Makes an average's layer, and finds from the graph's divisor whether padding counts."""
    named = match.named
    require_float(named["pooled"])
    layer = _pooling(LayerKind.AVERAGE_POOL, match)
    if (divisors := named.get("divisors")) and divisors.scalar is None:
        if not layer.window.is_padded or divisors.shape != (1, 1, *match.result.shape[2:]):
            raise Unsuitable("its divisor is not the size of the window")
        return replace(layer, divisors=divisors)

    def divides_by(count: int) -> bool:
        if divisors:
            return divisors.scalar == count
        return math.isclose(one_number(named["reciprocal"], "the factor") * count, 1, rel_tol=1e-6)

    if all(divides_by(rows * columns) for rows in _seen(layer, 0) for columns in _seen(layer, 1)):
        return layer
    if not divides_by(math.prod(layer.window.size)):
        raise Unsuitable("its divisor counts neither all of the padding nor none of it")
    if "y_zero" in named:
        raise Unsuitable("the library rejects quantised average pooling that counts padding")
    return replace(layer, counts_padding=True)


def _pooling(kind: LayerKind, match: Match) -> AclLayer:
    x, pooled = match.named["x"], match.named["pooled"]
    attributes = pooled.attributes
    require_shape(match.result, pooled)
    require_shape(pooled.operands[0], x)
    image, output = operand(x), operand(match.result)
    if "y_zero" in match.named:
        image, output = coded(image, match, "x"), coded(output, match, "y")
        if image.scale > _MOST_RESCALING * output.scale:
            raise Unsuitable("the result's scale is too much finer than the input's")
    if pooled.operator == "reduce":
        height, width = (x.shape[axis] if axis in attributes["axes"] else 1 for axis in (2, 3))
        return AclLayer(kind, image, output, window=LayerWindow((height, width)))
    window = window_of(attributes["size"], attributes)
    if window.dilations != (1, 1):
        raise Unsuitable("the library has no dilated pooling")
    if any(pad >= n for pad, n in zip(window.before + window.after, window.size * 2, strict=True)):
        raise Unsuitable("a window may see nothing but padding")
    return AclLayer(kind, image, output, window=window)


def _seen(layer: AclLayer, axis: int) -> set[int]:
    """Returns each count of rows, or columns, that the window can see of the unpadded image."""
    window, extent = layer.window, layer.input.shape[axis + 1]
    steps = range(layer.output.shape[axis + 1])
    starts = (step * window.strides[axis] - window.before[axis] for step in steps)
    return {min(start + window.size[axis], extent) - max(start, 0) for start in starts}
