"""Matches convolutions and dense layers, with their pad, bias, ReLU and requantising."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.offload import Match, Pattern, Tensor, anything, constant, op
from tensorkiln.offload.acl.layers import (
    AclLayer,
    LayerKind,
    LayerOperand,
    LayerWindow,
    Numbers,
    Unsuitable,
)
from tensorkiln.offload.acl.operands import (
    MOST_BYTES,
    coded,
    one_number,
    operand,
    order_of,
    quantised,
    require_float,
    require_shape,
    rows,
    scale_of,
    stored,
    window_of,
)

_X, _W = anything("x"), anything("w")
_LEAST_MULTIPLIER = 2.0**-30
_MOST_TERMS = (2**31 - 1) // (255 * 255)
_PAD_CODES = ("x_zero", "fill_code", "pad_zero", "padded_zero")


def _plus(inner: Pattern, name: str) -> Pattern:
    return (inner + constant(name)) | inner


def _activated(inner: Pattern) -> Pattern:
    relu = op("max", inner, constant("floor"))
    return op("min", relu, constant("ceiling")) | relu | inner


def _layer(operator: str, codes: Pattern) -> Pattern:
    """Returns the pattern of a product and what follows it, in floats or quantised.

    QLinear operators add their bias to the integer sums, and QDQ models to the scaled ones.
    """
    in_floats = op(operator, _X, _W).named("layer")
    sums = op(f"integer_{operator}", codes, _W, anything("x_zero"), anything("w_zero"))
    reals = op("cast", _plus(sums.named("layer"), "bias")).named("reals") * constant("factor")
    return _activated(_plus(in_floats, "shift")) | quantised(_activated(_plus(reals, "shift")))


_UNPADDED_REALS = op("dequantise", _X, constant("pad_scale"), constant("pad_zero"))
_PADDED_REALS = op("pad", _UNPADDED_REALS.named("unpadded"), constant("fill")).named("padded")
_PADDED_CODES = op("pad", _X, constant("fill_code")).named("padded") | op(
    "quantise", _PADDED_REALS, constant("padded_scale"), constant("padded_zero")
)

# In floats, `simplify` has already made a pad part of the convolution.
CONVOLUTION = _layer("conv", _PADDED_CODES | _X)
DENSE = _layer("matmul", _X)


def convolution(match: Match) -> AclLayer:
    x, w, attributes = match.named["x"], match.named["w"], match.named["layer"].attributes
    window = _with_pad(window_of(w.shape[2:], attributes), match)
    image, output, weights = operand(x), operand(match.result), _weights(w)
    if attributes["groups"] == 1:
        layer = AclLayer(LayerKind.CONVOLUTION, image, output, weights, window)
        if window.size == window.strides == (1, 1) and window.is_padded:
            raise Unsuitable("the library ignores the padding of a 1x1 convolution")
        if math.prod(output.shape[:-1]) * (weights.bytes // w.shape[0]) > MOST_BYTES:
            raise Unsuitable("the library would unfold the input into 2 GiB or more")
    elif attributes["groups"] == x.shape[1]:
        weights = replace(weights, shape=(*window.size, w.shape[0]))
        layer = AclLayer(LayerKind.DEPTHWISE, image, output, weights, window)
        if window.before[1] and not any((window.before[0], *window.after)):
            raise Unsuitable("the library reads past an image that is padded only on the left")
        if image.shape[1] == 1:
            raise Unsuitable("the library misreads an image of one row in a depthwise convolution")
    else:
        raise Unsuitable("the library has no grouped convolution other than depthwise")
    return _finished(layer, match, axis=1)


def dense(match: Match) -> AclLayer:
    x, w = match.named["x"], match.named["w"]
    weights, last = _weights(w), len(x.shape) - 1
    if len(w.shape) != 2:
        raise Unsuitable("the weights are a batch of matrices")
    if order_of(x)[-1] != last:
        raise Unsuitable("a 4-D tensor is channels-last in the library, which splits up its rows")
    layer = AclLayer(
        LayerKind.DENSE, rows(x), rows(match.result), replace(weights, shape=w.shape[::-1])
    )
    return _finished(layer, match, axis=last)


def _weights(w: Tensor) -> LayerOperand:
    if not w.is_constant:
        raise Unsuitable("the weights are not constant")
    return stored(w)


def _with_pad(window: LayerWindow, match: Match) -> LayerWindow:
    named = match.named
    if "padded" not in named:
        return window
    zeros = {one_number(named[name], "the zero point") for name in _PAD_CODES if name in named}
    is_border = len(zeros) == 1
    if "fill" in named:
        require_shape(named["unpadded"], named["x"])
        is_same = scale_of(named["pad_scale"]) == scale_of(named["padded_scale"])
        is_same &= named["layer"].operands[0].dtype == named["x"].dtype
        is_border &= is_same and named["fill"].scalar == 0
    if not is_border:
        raise Unsuitable("the pad does more than add a border of the zero point")
    require_shape(named["layer"].operands[0], named["padded"])
    before, after = (named["padded"].attributes[side] for side in ("before", "after"))
    if any(before[:2] + after[:2]) or min(before + after) < 0:
        raise Unsuitable("the pad crops, or is not on the spatial axes")
    return replace(
        window,
        before=(window.before[0] + before[2], window.before[1] + before[3]),
        after=(window.after[0] + after[2], window.after[1] + after[3]),
    )


def _finished(layer: AclLayer, match: Match, axis: int) -> AclLayer:
    """Adds to a layer all that follows its sums. `axis` is that of the result's channels."""
    named, result = match.named, match.result
    require_shape(result, named["layer"])
    bias, shift = (_per_channel(named.get(name), result, axis) for name in ("bias", "shift"))
    layer = replace(layer, bias=bias, shift=shift)
    if "floor" in named:
        ceiling = one_number(named["ceiling"], "the ceiling") if "ceiling" in named else math.inf
        if named["floor"].scalar != 0 or not ceiling > 0:
            raise Unsuitable("the activation is not a ReLU")
        layer = replace(layer, relu_ceiling=ceiling)
    if "factor" in named:
        return _requantised(layer, match)
    require_float(result)
    return layer


def _per_channel(bias: Tensor | None, result: Tensor, axis: int) -> Numbers:
    if bias is None:
        return 0
    if bias.scalar is not None:
        return bias.scalar
    aligned = (1,) * (len(result.shape) - len(bias.shape)) + bias.shape
    if aligned[axis] != math.prod(aligned):
        raise Unsuitable("the bias is not one number for each channel")
    return bias


def _requantised(layer: AclLayer, match: Match) -> AclLayer:
    """Gives a quantised layer its scales and zero points.

    The graph has only the ratio of the scales left. The weights get it, and the rest are 1.
    """
    assert layer.other
    named = match.named
    require_float(named["reals"])
    image, output = coded(layer.input, match, "x"), coded(layer.output, match, "y")
    factor = one_number(named["factor"], "the weights' scale")
    multiplier = factor / output.scale
    if not _LEAST_MULTIPLIER < multiplier < 0.999:
        raise Unsuitable(f"the sums are requantised by {multiplier:g}, outside the library's range")
    if math.prod(layer.other.shape) // output.shape[-1] > _MOST_TERMS:
        raise Unsuitable("the sums may overflow int32")
    zero = int(one_number(named["w_zero"], "the weights' zero point"))
    return replace(
        layer,
        input=image,
        other=replace(layer.other, scale=multiplier, zero=zero),
        output=replace(output, scale=1.0),
        factor=factor,
        relu_ceiling=_ceiling_in_codes(layer.relu_ceiling, output),
    )


def _ceiling_in_codes(ceiling: float | None, output: LayerOperand) -> float | None:
    if ceiling is None:
        return None
    if ceiling / output.scale >= 255 - output.zero:  # Saturation does that already.
        return math.inf if output.zero else None
    if (steps := round(ceiling / output.scale)) == 0:
        raise Unsuitable("the activation leaves only one code")
    return steps
