"""Converts normalisations to reductions and elementwise operators that fuse into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import (
    axes_of,
    axis_of,
    expect_at_least,
    expect_one_of,
    expect_rank,
)
from tensorkiln.frontend.converters.power import power
from tensorkiln.frontend.converters.reduction import l1_norm, l2_norm
from tensorkiln.frontend.converters.window import pooled, window_of
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import ONNX_CODES
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import product

_STASH_TYPES = {ONNX_CODES[dtype]: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}
_IMAGE_AXES = (0, 2, 3)


def _moments(b: OnnxBuilder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Returns the mean, the deviations from it, and the variance."""
    mean = b.mean(x, axes)
    deviations = b.apply("sub", x, mean)
    return mean, deviations, b.mean(b.apply("mul", deviations, deviations), axes)


def _inverse_root(b: OnnxBuilder, variance: Value, epsilon: float) -> Value:
    return b.apply("div", 1, b.apply("sqrt", b.apply("add", variance, epsilon)))


def _stash(stash_type: int) -> DType:
    """Returns the float type that `stash_type` names, or else float32.

    Exporters write 0 for the default, and ONNX Runtime ignores whatever is no float type.
    """
    return _STASH_TYPES.get(stash_type, FLOAT32)


def _stashed(b: OnnxBuilder, x: Value, stash_type: int) -> Value:
    """Returns `x` with at least the precision that `stash_type` asks for."""
    stash = _stash(stash_type)
    return b.cast(x, stash) if stash.bits > x.dtype.bits else x


def _per_channel(b: OnnxBuilder, parameter: Value, what: str, x: Value, axes: int = 1) -> Value:
    """Shapes a parameter to broadcast over `axes` axes of `x`, from its channels on."""
    expect_rank(parameter, what, axes)
    spanned = x.shape[1 : 1 + axes]
    for have, want in zip(parameter.shape, spanned, strict=True):
        b.require(equal(have, want, f"{what} has ", have, " elements for ", want, " channels"))
    return b.reshape(b.cast(parameter, x.dtype), (*spanned, *[1] * (x.rank - 1 - axes)))


def _channels_scaled(b: OnnxBuilder, x: Value, scale: Value, bias: Value) -> Value:
    scaled = b.apply("mul", x, _per_channel(b, scale, "scale", x))
    return b.apply("add", scaled, _per_channel(b, bias, "the bias", x))


@converter("BatchNormalization")
def batch_normalization_7(
    b: OnnxBuilder, x: Value, *parameters: Value, epsilon: float, momentum: float, spatial: int = 1
) -> list[Value]:
    """Converts BatchNormalization before opset 14, where further outputs ask for training mode."""
    if not any(b.wanted_results[1:]):
        return [_with_statistics(b, x, parameters, epsilon, spatial=bool(spatial))]
    expect_one_of(spatial, "in training mode, spatial", 1)
    return _in_training(b, x, parameters, epsilon, momentum)


@converter("BatchNormalization", since=14)
def batch_normalization(
    b: OnnxBuilder,
    x: Value,
    *parameters: Value,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> list[Value]:
    if not training_mode:
        return [_with_statistics(b, x, parameters, epsilon)]
    return _in_training(b, x, parameters, epsilon, momentum)[:3]


def _in_training(
    b: OnnxBuilder, x: Value, parameters: Sequence[Value], epsilon: float, momentum: float
) -> list[Value]:
    """Normalises by the batch's own statistics.

    It returns the result, the running statistics, and the batch's mean and inverse standard
    deviation.
    """
    channelled = _with_channels(b, x)
    scale, bias, *running = parameters
    mean, deviations, variance = _moments(b, channelled, [0, *range(2, x.rank)])
    inverse = _inverse_root(b, variance, epsilon)
    normalised = b.apply("mul", deviations, inverse)
    results = [b.reshape(_channels_scaled(b, normalised, scale, bias), x.shape)]
    for old, new in zip(running, (mean, variance), strict=True):
        kept = b.scaled(_per_channel(b, old, "a running statistic", channelled), momentum)
        updated = b.apply("add", kept, b.scaled(new, 1 - momentum))
        results.append(b.cast(b.reshape(updated, old.shape), old.dtype))
    return results + [b.reshape(saved, (saved.size,)) for saved in (mean, inverse)]


def _with_channels(b: OnnxBuilder, x: Value) -> Value:
    expect_rank(x, "the input", 1, or_more=True)
    return x if x.rank > 1 else b.reshape(x, (*x.shape, 1))


def _with_statistics(
    b: OnnxBuilder, x: Value, parameters: Sequence[Value], epsilon: float, spatial: bool = True
) -> Value:
    """Normalises by the given statistics.

    The parameters are combined first, so that they fold to one factor and one shift.
    """
    channelled = _with_channels(b, x)
    scale, bias, mean, variance = (
        _per_channel(b, parameter, what, channelled, 1 if spatial else channelled.rank - 1)
        for parameter, what in zip(parameters, ("scale", "B", "mean", "var"), strict=True)
    )
    factor = b.apply("div", scale, b.apply("sqrt", b.apply("add", variance, epsilon)))
    shift = b.apply("sub", bias, b.apply("mul", mean, factor))
    return b.reshape(b.apply("add", b.apply("mul", channelled, factor), shift), x.shape)


@converter("InstanceNormalization")
def instance_normalization(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float
) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    normalised = b.apply("standardise", x, groups=None, epsilon=epsilon)
    return _channels_scaled(b, normalised, scale, bias)


def _standardised_groups(b: OnnxBuilder, x: Value, groups: int, epsilon: float) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    expect_at_least(1, "num_groups", groups)
    return b.apply("standardise", x, groups=groups, epsilon=epsilon)


def _per_group(b: OnnxBuilder, parameter: Value, what: str, x: Value, groups: int) -> Value:
    """Repeats a group's parameter for each of its channels."""
    expect_rank(parameter, what, 1)
    have = parameter.size
    b.require(equal(have, groups, f"{what} has ", have, f" elements for {groups} groups"))
    repeated = b.broadcast(b.reshape(parameter, (groups, 1)), (groups, x.shape[1] // groups))
    return b.reshape(repeated, (x.shape[1],))


@converter("GroupNormalization")
def group_normalization_18(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int
) -> Value:
    """Converts GroupNormalization before opset 21, whose parameters are by group, not channel."""
    normalised = _standardised_groups(b, x, num_groups, epsilon)
    scale = _per_group(b, scale, "scale", x, num_groups)
    return _channels_scaled(b, normalised, scale, _per_group(b, bias, "the bias", x, num_groups))


@converter("GroupNormalization", since=21)
def group_normalization(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int,
) -> Value:
    normalised = _standardised_groups(b, _stashed(b, x, stash_type), num_groups, epsilon)
    return _channels_scaled(b, b.cast(normalised, x.dtype), scale, bias)


@converter("LayerNormalization")
def layer_normalization(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Value]:
    axes = range(axis_of(axis, x.rank), x.rank)
    mean, deviations, variance = _moments(b, _stashed(b, x, stash_type), axes)
    inverse = _inverse_root(b, variance, epsilon)
    normalised = b.cast(b.apply("mul", deviations, inverse), scale.dtype)
    result = b.apply("mul", normalised, b.fitted(scale, x.shape, "scale"))
    if bias:
        result = b.apply("add", result, b.fitted(bias, x.shape, "the bias"))
    return [result, *(b.cast(statistic, _stash(stash_type)) for statistic in (mean, inverse))]


@converter("SimplifiedLayerNormalization")
@converter("RMSNormalization")
def rms_normalization(
    b: OnnxBuilder, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    x = _stashed(b, x, stash_type)
    mean_square = b.mean(b.apply("mul", x, x), range(axis_of(axis, x.rank), x.rank))
    inverse = _inverse_root(b, mean_square, epsilon)
    normalised = b.cast(b.apply("mul", x, inverse), scale.dtype)
    result = b.apply("mul", normalised, b.fitted(scale, x.shape, "scale"))
    return [result, b.cast(inverse, _stash(stash_type))]


@converter("MeanVarianceNormalization")
def mean_variance_normalization_1(
    b: OnnxBuilder, x: Value, *, across_channels: int, normalize_variance: int
) -> Value:
    axes = [axis for axis in (range(4) if across_channels else _IMAGE_AXES) if axis < x.rank]
    if normalize_variance:
        return mean_variance_normalization(b, x, axes=axes)
    return b.apply("sub", x, b.mean(x, axes))


@converter("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    b: OnnxBuilder, x: Value, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Value:
    if axes == _IMAGE_AXES:  # The default also serves an input of a lower rank.
        axes = [axis for axis in axes if axis < x.rank]
    _, deviations, variance = _moments(b, x, axes_of(axes, x.rank) or range(x.rank))
    return b.apply("div", deviations, b.apply("add", b.apply("sqrt", variance), epsilon))


@converter("LpNormalization")
def lp_normalization(b: OnnxBuilder, x: Value, *, axis: int, p: int) -> Value:
    expect_one_of(p, "p", 1, 2)
    norm = (l1_norm if p == 1 else l2_norm)(b, x, [axis_of(axis, x.rank)])
    return b.apply("select", b.apply("eq", norm, 0), 0, b.apply("div", x, norm))


@converter("LRN")
def lrn(b: OnnxBuilder, x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    expect_at_least(1, "size", size)
    # With the channels as a spatial axis, their neighbourhoods are a pooling window.
    image = b.reshape(b.apply("mul", x, x), (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    window = window_of(image, (size, 1), "NOTSET", pads, (), ())
    sums = b.reshape(pooled(b, "add", image, window), x.shape)
    base = b.apply("add", b.scaled(sums, alpha / size), bias)
    return b.apply("div", x, power(b, base, b.constant(beta, x.dtype)))
