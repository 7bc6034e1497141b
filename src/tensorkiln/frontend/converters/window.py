"""Converts convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.converters.power import power
from tensorkiln.frontend.limits import MAX_WINDOW, check_size
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import Index, Shape, maximum, minimum, product, total
from tensorkiln.ops.window import Window


def window_of(
    x: Value,
    size: Sequence[Index],
    auto_pad: str,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Window:
    """Returns the window that a node's attributes describe.

    An empty list stands for the default.
    """
    expect_rank(x, "the input", 3, or_more=True)
    rank = x.rank - 2
    strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    for what, items in (("kernel_shape", size), ("strides", strides), ("dilations", dilations)):
        expect_length(items, what, rank)
        expect_at_least(1, what, *(item for item in items if isinstance(item, int)))
    pads = tuple(pads or [0] * 2 * rank)
    expect_length(pads, "pads", 2 * rank)
    expect_at_least(0, "pads", *pads)
    if any(isinstance(n, int) and n > MAX_WINDOW for n in (*size, *strides, *dilations, *pads)):
        raise UnsupportedError(f"the window is past the limit of {MAX_WINDOW}")
    auto_pad = auto_pad or "NOTSET"
    expect_one_of(auto_pad, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad != "NOTSET" and any(pads):
        raise ModelError(f"pads cannot be given with auto_pad {auto_pad}")
    window = Window(tuple(size), strides, dilations, pads[:rank], pads[rank:])
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], window.spans, strides, strict=True)
        needed = [maximum(span - 1 - (n - 1) % stride, 0) for n, span, stride in axes]
        before = tuple((width + (auto_pad == "SAME_LOWER")) // 2 for width in needed)
        after = tuple(width - part for width, part in zip(needed, before, strict=True))
        window = replace(window, before=before, after=after)
    check_size(x.shape[:2] + _padded_extents(x, window), x.dtype)
    return window


def _padded_extents(x: Value, window: Window) -> Shape:
    return tuple(map(total, zip(window.before, x.shape[2:], window.after, strict=True)))


def _rounded_up(x: Value, window: Window) -> Window:
    """Pads further for a last, partial step, unless that would start in the padding."""
    after = []
    axes = zip(_padded_extents(x, window), window.spans, window.strides, window.after, strict=True)
    for extent, span, stride, given in axes:
        width = minimum(given + stride - 1, span - 1)
        unreached = (extent - given + width - span) % stride
        after.append(maximum(width - unreached, 0) if isinstance(unreached, int) else width)
    return replace(window, after=tuple(after))


def _overhanging(b: OnnxBuilder, x: Value, window: Window) -> Window:
    """Pads further where the window is larger than the input, by less than a stride.

    ONNX Runtime rounds the number of steps towards zero, so such a window still has one place.
    """
    after = []
    axes = zip(x.shape[2:], _padded_extents(x, window), window.spans, window.strides, strict=True)
    for (extent, padded, span, stride), given in zip(axes, window.after, strict=True):
        width = maximum(span - padded, 0)
        widest = span - (padded - extent) - 1  # That is for an input of one element.
        if stride == 1 or width == 0 or is_nonnegative(-widest):
            after.append(given)
            continue
        b.require(at_least(extent, 1, "the window is larger than the empty input"))
        # With a name of its own, the size does not grow along a chain of pools.
        extended = b.define(padded + minimum(width, stride - 1))
        after.append(given + extended - padded)
    return replace(window, after=tuple(after))


@converter("Conv")
def conv(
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
) -> Value:
    w, placement = convolution_of(b, x, w, auto_pad, kernel_shape, pads, strides, dilations)
    return with_channel_bias(b, b.apply("conv", x, w, groups=group, **placement), bias)


def convolution_of(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    auto_pad: str,
    kernel_shape: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> tuple[Value, dict[str, Shape]]:
    """Returns the weight in its stated shape, and the attributes that place its window."""
    expect_rank(w, "the weight", x.rank)
    if kernel_shape:
        expect_length(kernel_shape, "kernel_shape", len(w.shape[2:]))
        mismatch = f"kernel_shape {list(kernel_shape)} does not fit weight {list(w.shape)}"
        for stated, actual in zip(kernel_shape, w.shape[2:], strict=True):
            b.require(equal(stated, actual, mismatch))
        w = b.reshape(w, (*w.shape[:2], *kernel_shape))
    window = window_of(x, w.shape[2:], auto_pad, pads, strides, dilations)
    return w, {name: field for name, field in vars(window).items() if name != "size"}


def with_channel_bias(b: OnnxBuilder, result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    expect_rank(bias, "the bias", 1)
    have, want = bias.shape[0], result.shape[1]
    b.require(equal(have, want, "the bias has ", have, " elements for ", want, " filters"))
    return b.apply("add", result, b.reshape(bias, (want, *[1] * (result.rank - 2))))


def pooled(b: OnnxBuilder, op: str, x: Value, window: Window) -> Value:
    return b.apply("pool", x, op=op, **vars(window))


def pool_windows(
    b: OnnxBuilder,
    x: Value,
    size: Sequence[int],
    auto_pad: str,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: int,
) -> tuple[Window, Window]:
    """Returns the window as stated, and as it slides.

    As in ONNX Runtime, `auto_pad` overrides `pads`.
    """
    pads = pads if auto_pad in ("", "NOTSET") else ()
    stated = window_of(x, size, auto_pad, pads, strides, dilations)
    if auto_pad.startswith("SAME"):
        return stated, stated
    return stated, _rounded_up(x, stated) if ceil_mode else _overhanging(b, x, stated)


@converter("MaxPool")
def max_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Value]:
    expect_one_of(storage_order, "storage_order", 0, 1)
    _, window = pool_windows(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    results = [pooled(b, "max", x, window)]
    if any(b.wanted_results[1:]):
        results.append(b.apply("pool_argmax", x, column_major=bool(storage_order), **vars(window)))
    return results


@converter("AveragePool")
def average_pool_7(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    count_include_pad: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Value:
    """Converts AveragePool before opset 19.

    In these opsets, ONNX Runtime counts as padding what a window larger than the input adds.
    """
    stated, window = pool_windows(b, x, kernel_shape, auto_pad, pads, strides, (), ceil_mode)
    return averaged(b, x, window, (stated if ceil_mode else window) if count_include_pad else None)


@converter("AveragePool", since=19)
def average_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    count_include_pad: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Value:
    stated, window = pool_windows(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return averaged(b, x, window, stated if count_include_pad else None)


def averaged(b: OnnxBuilder, x: Value, window: Window, counting: Window | None) -> Value:
    """Averages each window.

    The pads of `counting` count as elements, but not those that `window` has beyond them.
    """
    sums, counted = pooled(b, "add", x, window), x.shape[2:]
    if counting:
        counted = _padded_extents(x, counting)
        added = tuple(a - given for a, given in zip(window.after, counting.after, strict=True))
        window = replace(window, before=(0,) * len(added), after=added)
    if all(b.is_nonnegative(-width) for width in window.before + window.after):
        return b.divided(sums, product(window.size))
    return b.apply("div", sums, pooled(b, "add", b.full(1, (1, 1, *counted), x.dtype), window))


@converter("LpPool")
def lp_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    p: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Value:
    _, window = pool_windows(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _lp_norm(b, x, p, partial(pooled, b, "add", window=window))


def _lp_norm(b: OnnxBuilder, x: Value, p: int, summed: Callable[[Value], Value]) -> Value:
    expect_at_least(1, "p", p)
    sums = summed(power(b, b.apply("abs", x), b.constant(p, x.dtype)))
    return b.apply("sqrt", sums) if p == 2 else power(b, sums, b.constant(1 / p, x.dtype))


def _spatial_axes(x: Value) -> range:
    expect_rank(x, "the input", 2, or_more=True)
    return range(2, x.rank)


@converter("GlobalMaxPool")
def global_max_pool(b: OnnxBuilder, x: Value) -> Value:
    return b.reduce("max", x, _spatial_axes(x))


@converter("GlobalAveragePool")
def global_average_pool(b: OnnxBuilder, x: Value) -> Value:
    return b.mean(x, _spatial_axes(x))


@converter("GlobalLpPool")
def global_lp_pool(b: OnnxBuilder, x: Value, *, p: int) -> Value:
    return _lp_norm(b, x, p, partial(b.reduce, "add", axes=_spatial_axes(x)))
