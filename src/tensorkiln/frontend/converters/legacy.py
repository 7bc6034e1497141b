"""Converts the experimental operators that the standard dropped, and ONNX Runtime still runs."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_rank
from tensorkiln.frontend.converters.activation import softplus
from tensorkiln.frontend.converters.reshaping import identity
from tensorkiln.frontend.converters.slicing import slice_
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal

RENAMED = [
    converter("DynamicSlice")(slice_),
    converter("MemcpyFromHost")(identity),
    converter("MemcpyToHost")(identity),
]


@converter("Affine")
def affine(b: OnnxBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.apply("add", b.scaled(x, alpha), beta)


@converter("Scale")
def scale(b: OnnxBuilder, x: Value, *, scale: float) -> Value:
    return b.scaled(x, scale)


@converter("ScaledTanh")
def scaled_tanh(b: OnnxBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.scaled(b.apply("tanh", b.scaled(x, beta)), alpha)


@converter("ParametricSoftplus")
def parametric_softplus(b: OnnxBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.scaled(softplus(b, b.scaled(x, beta)), alpha)


@converter("ImageScaler")
def image_scaler(b: OnnxBuilder, x: Value, *, scale: float, bias: Sequence[float] = ()) -> Value:
    expect_rank(x, "the input", 4)
    if not bias:
        return b.scaled(x, scale)
    channels = x.shape[1]
    b.require(equal(len(bias), channels, f"bias has {len(bias)} elements for ", channels))
    shifts = b.reshape(b.constant(bias, x.dtype), (len(bias), 1, 1))
    return b.apply("add", b.scaled(x, scale), shifts)


@converter("Crop")
def crop(b: OnnxBuilder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """Converts Crop, whose `border` is left, top, right and bottom.

    `scale`, a height and a width, overrides the last two.
    """
    expect_rank(x, "the input", 4)
    expect_length(border, "border", 4)
    expect_at_least(0, "border and scale", *border, *scale)
    left, top, right, bottom = border
    sizes = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    expect_length(sizes, "scale", 2)
    for extent, start, size in zip(x.shape[2:], (top, left), sizes, strict=True):
        message = ("the crop does not fit a dimension of ", extent)
        b.require(at_least(size, 0, *message))
        b.require(at_least(extent, start + size, *message))
    return b.slice(x, {2: (top, 1, sizes[0]), 3: (left, 1, sizes[1])})
