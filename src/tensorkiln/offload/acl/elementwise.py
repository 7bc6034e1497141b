"""Turns additions and reshapes into the library's layers."""

from __future__ import annotations

from tensorkiln.offload import Match, Tensor, anything, op
from tensorkiln.offload.acl.layers import AclLayer, LayerKind, Unsuitable
from tensorkiln.offload.acl.operands import (
    coded,
    dequantised,
    floats,
    order_of,
    quantised,
    require_float,
    rows,
)

ADD = (floats("a") + floats("b")) | quantised(dequantised("a") + dequantised("b"))
RESHAPE = op("reshape", anything("x"))


def add(match: Match) -> AclLayer:
    named, result = match.named, match.result
    if not named["a"].shape == named["b"].shape == result.shape:
        raise Unsuitable("the operands differ in shape")
    a, b, y = rows(named["a"]), rows(named["b"]), rows(result)
    if "y_zero" in named:
        return AclLayer(
            LayerKind.ADD, coded(a, match, "a"), coded(y, match, "y"), coded(b, match, "b")
        )
    require_float(result)
    return AclLayer(LayerKind.ADD, a, y, b)


def reshape(match: Match) -> AclLayer:
    x = match.named["x"]
    if not (_lies_in_order(x) and _lies_in_order(match.result)):
        raise Unsuitable("in channels-last it would move elements, where our code only readdresses")
    return AclLayer(LayerKind.RESHAPE, rows(x), rows(match.result))


def _lies_in_order(tensor: Tensor) -> bool:
    long_axes = [axis for axis in order_of(tensor) if tensor.shape[axis] != 1]
    return long_axes == sorted(long_axes)
