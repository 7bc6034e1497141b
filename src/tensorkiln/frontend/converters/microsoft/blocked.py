"""Converts the `com.microsoft.nchwc` operators, whose images keep their channels in blocks.

Such an image has the shape (batch, channels, rows, columns), but its elements lie as (batch,
channels / block, rows, columns, block). Each converter undoes that, applies the standard operator
and blocks the result. `passes/channel_orders.py` then cancels those steps.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorkiln.base import host
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.errors import ModelError
from tensorkiln.base.notices import warn
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.converters import window
from tensorkiln.frontend.converters.microsoft.activation import activated
from tensorkiln.frontend.converters.microsoft.common import (
    as_channels_first,
    as_channels_last,
    plus,
)
from tensorkiln.frontend.converters.resize import resize
from tensorkiln.frontend.microsoft_schemas import BLOCKED_DOMAIN
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.ops.channels import BLOCKS_UNDONE

_nchwc = partial(converter, domain=BLOCKED_DOMAIN)
_WAY_OUT = "save it with ORT_ENABLE_EXTENDED, or use the original model"


def block_size() -> int:
    """Gives ONNX Runtime's block size on this machine. A file does not record its own."""
    return 8 if host.architecture() == "x86_64" and "avx512f" not in host.cpu_features() else 16


def _blocks(b: OnnxBuilder, x: Value, axis: int) -> int:
    """Counts the blocks along an axis of channels."""
    (channels,) = b.fixed_shape((x.shape[axis],), "the number of channels")
    if channels % block_size():
        raise _from_another_machine(f"{channels} channels do not fill blocks of {block_size()}")
    return channels // block_size()


def _from_another_machine(evidence: str) -> ModelError:
    return ModelError(f"{evidence}, so the file was optimised for another processor: {_WAY_OUT}")


def _blocked(b: OnnxBuilder, x: Value) -> Value:
    _blocks(b, x, 1)
    return b.reshape(b.apply("channel_blocks", x, block=block_size()), x.shape)


def _unblocked(b: OnnxBuilder, x: Value) -> Value:
    expect_rank(x, "a blocked image", 4)
    split = b.reshape(x, (x.shape[0], _blocks(b, x, 1), *x.shape[2:], block_size()))
    return b.reshape(b.transpose(split, BLOCKS_UNDONE), x.shape)


@_nchwc("ReorderInput")
def reorder_input(b: OnnxBuilder, x: Value, *, channels_last: int) -> Value:
    expect_rank(x, "the input", 4)
    x = as_channels_first(b, x, channels_last)
    if missing := -x.shape[1] % block_size():
        x = b.apply("pad", x, b.constant(0, x.dtype), before=(0,) * 4, after=(0, missing, 0, 0))
    return _blocked(b, x)


@_nchwc("ReorderOutput")
def reorder_output(b: OnnxBuilder, x: Value, *, channels: int, channels_last: int) -> Value:
    x, block = _unblocked(b, x), block_size()
    if -(-channels // block) != _blocks(b, x, 1):
        raise _from_another_machine(f"blocks of {block} do not pad {channels} to {x.shape[1]}")
    return as_channels_last(b, b.slice(x, {1: (0, 1, channels)}), channels_last)


@_nchwc("Conv", passes_on=[window.conv])
def conv(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window_attributes: Any,
) -> Value:
    expect_rank(x, "the input", 4)
    expect_rank(w, "the weight", 4)
    block, filters = block_size(), _blocks(b, w, 0)
    (depth,) = b.fixed_shape(w.shape[1:2], "the number of channels")
    warn(
        "ONNX Runtime laid out this model's weights for the processor that saved it, and did not "
        f"record which. They are read in blocks of {block} channels, as it would read them here. "
        f"If the file is from another machine, results may be wrong: {_WAY_OUT}."
    )
    if depth >= block:
        stored = b.reshape(w, (filters, _blocks(b, w, 1), *w.shape[2:], block, block))
        w = b.reshape(b.transpose(stored, (0, 5, 1, 4, 2, 3)), w.shape)
    else:
        stored = b.reshape(w, (filters, *w.shape[1:], block))
        w = b.reshape(b.transpose(stored, (0, 4, 1, 2, 3)), w.shape)
    # A layer with fewer channels than a block, such as the first, reads an ordinary image.
    if depth >= block or window_attributes["group"] > 1:
        x = _unblocked(b, x)
    if _only_scales(x, w, window_attributes):
        y = window.with_channel_bias(b, b.apply("mul", x, b.reshape(w, w.shape[:3])), bias)
    else:
        y = window.conv(b, x, w, bias, **window_attributes)
    y = plus(b, y, addend and _unblocked(b, addend), "Sum")
    return _blocked(b, activated(b, y, activation, activation_params))


def _only_scales(x: Value, w: Value, attributes: Mapping[str, Any]) -> bool:
    """Says whether a convolution only scales each channel.

    Batch normalisation is saved as a 1x1 depthwise convolution, which would need a kernel.
    """
    is_dense = not any(attributes.get("pads", ())) and set(attributes.get("strides", ())) <= {1}
    return is_dense and w.shape == (x.shape[1], 1, 1, 1) and attributes["group"] == x.shape[1]


def _on_blocks(pool: Callable[..., Value], b: OnnxBuilder, x: Value, **attributes: Any) -> Value:
    return _blocked(b, pool(b, _unblocked(b, x), **attributes))


@_nchwc("MaxPool", passes_on=[window.max_pool])
def max_pool(b: OnnxBuilder, x: Value, **attributes: Any) -> Value:
    return _blocked(b, window.max_pool(b, _unblocked(b, x), **attributes)[0])


POOLS = [
    _nchwc("AveragePool", passes_on=[window.average_pool])(
        partial(_on_blocks, window.average_pool)
    ),
    _nchwc("GlobalAveragePool")(partial(_on_blocks, window.global_average_pool)),
    _nchwc("GlobalMaxPool")(partial(_on_blocks, window.global_max_pool)),
]


@_nchwc("Upsample")
def upsample(
    b: OnnxBuilder,
    x: Value,
    *,
    scales: Sequence[int],
    mode: str,
    coordinate_transformation_mode: str,
) -> Value:
    expect_one_of(mode, "mode", "nearest", "linear")
    expect_length(scales, "scales", 4)
    expect_at_least(1, "scales", *scales)
    if tuple(scales[:2]) != (1, 1):
        raise ModelError(f"scales {list(scales)} would change the batch or the channels")
    resized = resize(
        b, _unblocked(b, x), None, b.constant(scales, FLOAT32),
        mode=mode, coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode="floor", cubic_coeff_a=0, exclude_outside=0, extrapolation_value=0,
    )  # fmt: skip
    return _blocked(b, resized)
