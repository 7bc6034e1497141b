"""Converts transposed convolution, and Col2Im.

No zeros are inserted, in the input or in the weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_rank
from tensorkiln.frontend.converters.window import window_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, Shape, maximum, product
from tensorkiln.ops.scatter import same_shape
from tensorkiln.ops.window import Window


def kernel_of(b: OnnxBuilder, x: Value, w: Value, kernel_shape: Sequence[int]) -> Value:
    """Returns the weight, with its window as the node states it."""
    expect_rank(x, "the input", 3, or_more=True)
    expect_rank(w, "the weight", x.rank)
    shape = (*w.shape[:2], *(kernel_shape or w.shape[2:]))
    for requirement in same_shape("the weight", w.shape, shape):
        b.require(requirement)
    return b.reshape(w, shape)


def bias_of(b: OnnxBuilder, bias: Value, channels: Index, rank: int) -> Value:
    """Returns the bias, ready to add to (batch, channel, ...)."""
    for requirement in same_shape("the bias", bias.shape, [channels]):
        b.require(requirement)
    return b.reshape(bias, (channels, *[1] * (rank - 2)))


@converter("ConvTranspose")
def conv_transpose(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    w = kernel_of(b, x, w, kernel_shape)
    window = window_of(x, w.shape[2:], auto_pad, pads, strides, dilations)
    expect_at_least(1, "group", group)
    have, want = x.shape[1], w.shape[0]
    b.require(equal(have, want, "the input has ", have, " channels but the weight expects ", want))
    b.require(equal(want % group, 0, want, f" channels do not divide into {group} groups"))
    starts, shape = _crop(x, window, auto_pad, output_padding, output_shape)
    for extent in shape:
        b.require(at_least(extent, 1, "the output would have a dimension of ", extent))
    bias = bias and bias_of(b, bias, group * w.shape[1], x.rank)

    # As (group, output channel, input channel, ...).
    w = b.reshape(w, (group, want // group, *w.shape[1:]))
    w = b.transpose(w, (0, 2, 1, *range(3, w.rank)))
    axes = zip(window.size, window.strides, window.dilations, strict=True)
    if all(stride == 1 or (dilation == 1 and k % stride == 0) for k, stride, dilation in axes):
        return _by_phases(b, x, w, bias, window, starts, shape)
    y = _by_taps(b, x, w, window, starts, shape)
    return b.apply("add", y, bias) if bias else y


def _crop(
    x: Value, window: Window, auto_pad: str, extra: Sequence[int], stated: Sequence[int]
) -> tuple[Shape, Shape]:
    """Returns where the output starts among the positions that the windows reach, and its size."""
    rank = x.rank - 2
    extra = extra or [0] * rank
    expect_length(extra, "output_padding", rank)
    expect_at_least(0, "output_padding", *extra)
    axes = zip(x.shape[2:], window.strides, window.spans, extra, strict=True)
    whole = [(n - 1) * stride + span + more for n, stride, span, more in axes]
    shape: Shape
    if stated:
        # Some exporters put the batch and the channels in front.
        shape = tuple(stated[2:] if len(stated) == x.rank else stated)
        expect_length(shape, "output_shape", rank)
    elif auto_pad.startswith("SAME"):
        shape = tuple(n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True))
    else:
        sides = zip(whole, window.before, window.after, strict=True)
        return window.before, tuple(n - before - after for n, before, after in sides)
    spare = [maximum(n - kept, 0) for n, kept in zip(whole, shape, strict=True)]
    return tuple((n + (auto_pad != "SAME_UPPER")) // 2 for n in spare), shape


def _by_phases(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None,
    window: Window,
    starts: Shape,
    shape: Shape,
) -> Value:
    """Computes a transposed convolution with each phase of the strides as a channel of a `conv`.

    All phases must have as many taps.
    """
    (groups, width, depth), rank, strides = w.shape[:3], x.rank - 2, window.strides
    taps = [k // stride for k, stride in zip(window.size, strides, strict=True)]
    w = b.reshape(w, (*w.shape[:3], *(n for pair in zip(taps, strides, strict=True) for n in pair)))
    w = b.slice(w, {3 + 2 * axis: (n - 1, -1, n) for axis, n in enumerate(taps) if n != 1})
    w = b.transpose(w, (0, *range(4, w.rank, 2), 1, 2, *range(3, w.rank, 2)))
    filters = groups * product(strides) * width
    w = b.reshape(w, (filters, depth, *taps))

    before, after, offsets = [], [], []
    for axis, stride in enumerate(strides):
        reach, start = (taps[axis] - 1) * window.dilations[axis], starts[axis]
        before.append(maximum(reach - start // stride, 0))
        after.append(maximum((start + shape[axis] - 1) // stride + 1 - x.shape[2 + axis], 0))
        offsets.append(start - (reach - before[-1]) * stride)
    placement = {"before": tuple(before), "after": tuple(after), "dilations": window.dilations}
    y = b.apply("conv", x, w, groups=groups, strides=(1,) * rank, **placement)
    if bias:
        each = b.broadcast(b.reshape(bias, (groups, 1, width)), (groups, product(strides), width))
        y = b.apply("add", y, b.reshape(each, (filters, *[1] * rank)))
    if product(strides) == 1 and y.shape[2:] == shape and all(offset == 0 for offset in offsets):
        return y
    return b.apply(
        "interleave",
        y,
        groups=groups,
        width=width,
        strides=strides,
        starts=tuple(offsets),
        shape=shape,
    )


def _by_taps(
    b: OnnxBuilder, x: Value, w: Value, window: Window, starts: Shape, shape: Shape
) -> Value:
    """Computes a transposed convolution with each tap as a channel of a pointwise `conv`.

    The windows are then added. This serves where `_by_phases` does not.
    """
    groups, width, depth = w.shape[:3]
    ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    w = b.transpose(w, (0, *range(3, w.rank), 1, 2))
    w = b.reshape(w, (groups * product(window.size) * width, depth, *ones))
    y = b.apply(
        "conv", x, w, groups=groups, strides=ones, dilations=ones, before=zeros, after=zeros
    )
    return _overlapped(b, y, groups, width, window, starts, shape)


def _overlapped(
    b: OnnxBuilder,
    x: Value,
    groups: Index,
    width: Index,
    window: Window,
    starts: Shape,
    shape: Shape,
) -> Value:
    placement = {"size": window.size, "strides": window.strides, "dilations": window.dilations}
    return b.apply(
        "overlap_add", x, groups=groups, width=width, starts=starts, shape=shape, **placement
    )


@converter("Col2Im")
def col_to_im(
    b: OnnxBuilder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Value:
    expect_rank(x, "the input", 3)
    shape = b.integers(image_shape, "image_shape", least=1)
    size = b.integers(block_shape, "block_shape", least=1)
    batch, rows, blocks = x.shape
    taps = b.define(b.full(0, size, x.dtype).size, least=1)
    channels = b.define(rows // taps)
    b.require(equal(rows % taps, 0, "the input's ", rows, " rows are no multiple of ", taps))
    image = b.full(0, (batch, channels, *shape), x.dtype)
    window = window_of(image, size, "NOTSET", pads, strides, dilations)
    counts = slides(b, image, window)
    have, want = blocks, product(counts)
    b.require(equal(have, want, "the input has ", have, " blocks, but the image takes ", want))
    columns = b.reshape(x, (batch, rows, *counts))
    return _overlapped(b, columns, channels, 1, window, window.before, shape)


def slides(b: OnnxBuilder, x: Value, window: Window) -> Shape:
    """Returns how many places the window takes along each spatial axis of `x`."""
    counts = []
    for axis, extent in enumerate(x.shape[2:]):
        slack = extent + window.before[axis] + window.after[axis] - window.spans[axis]
        b.require(at_least(slack, 0, "the window is larger than the padded image, by ", -slack))
        counts.append(slack // window.strides[axis] + 1)
    return tuple(counts)
