"""Converts operators that cut tensors down, or put a border around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axes_of, axis_of, expect_length, expect_one_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.bounds import distribute
from tensorkiln.ir.index import LIMIT, Index, ceil_div, maximum, minimum, total
from tensorkiln.ops.reduction import along

_INT32_MAX = (1 << 31) - 1
_Range: TypeAlias = tuple[Index, Index, Index]
"""A start, a step and a count."""


@converter("Slice")
def slice_1(
    b: OnnxBuilder,
    x: Value,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
) -> Value:
    return slice_(b, x, b.constant(starts, INT64), b.constant(ends, INT64), axes)


@converter("Slice", since=10)
def slice_(
    b: OnnxBuilder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | Sequence[int] | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = b.integers(starts, "starts"), b.integers(ends, "ends")
    strides = b.integers(steps, "steps") if steps else (1,) * len(firsts)
    cut = axes_of(range(len(firsts)) if axes is None else b.fixed_integers(axes, "axes"), x.rank)
    for what, items in (("ends", lasts), ("axes", cut), ("steps", strides)):
        expect_length(items, what, len(firsts))
    ranges = {
        axis: _clamped(b, x.shape[axis], start, end, step)
        for axis, start, end, step in zip(cut, firsts, lasts, strides, strict=True)
    }
    return b.slice(x, ranges)


def _clamped(b: OnnxBuilder, extent: Index, start: Index, end: Index, step: Index) -> _Range:
    """Returns the start, step and count of a slice that is clamped to its axis.

    A bound is left unclamped on the side where the range is empty, which keeps it plain.
    """
    start, end = _from_front(b, start, extent), _from_front(b, end, extent)
    pace = minimum(maximum(step, -step), LIMIT)
    b.require(at_least(pace, 1, "a step cannot be 0"))

    def forwards() -> tuple[Index, Index]:
        first = b.at_least_zero(start)
        return first, minimum(end, extent) - first

    def backwards() -> tuple[Index, Index]:
        first = minimum(b.at_least_zero(start), extent - 1)
        return first, first - maximum(end, -1)

    if isinstance(step, int):
        first, span = forwards() if step > 0 else backwards()
        step = pace if step > 0 else -pace
    else:
        ascends = minimum(maximum(step, 0), 1)
        first, span = (
            b.define(ascends * up + (1 - ascends) * down, least=-2 * LIMIT)
            for up, down in zip(forwards(), backwards(), strict=True)
        )
    count = b.shortened(b.at_least_zero(ceil_div(distribute(span), maximum(pace, 1))))
    return (0 if count == 0 else first), (1 if count in (0, 1) else step), count


def _from_front(b: OnnxBuilder, bound: Index, extent: Index) -> Index:
    """Returns a slice's bound, counted from the front.

    Exporters write an open end as the extreme of int64 or int32.
    """
    if not isinstance(bound, int):
        if b.is_nonnegative(bound):
            return bound
        return b.define(bound + extent * minimum(maximum(-bound, 0), 1), least=-LIMIT)
    if bound in (_INT32_MAX, -_INT32_MAX, -_INT32_MAX - 1) and not isinstance(extent, int):
        b.require(at_least(_INT32_MAX - 1, extent, "int32 cannot slice a dimension of ", extent))
    elif abs(bound) < LIMIT:
        return bound + extent if bound < 0 else bound
    return extent if bound > 0 else -1


@converter("Split")
def split_2(b: OnnxBuilder, x: Value, *, axis: int, split: Sequence[int] = ()) -> list[Value]:
    return split_13(b, x, b.constant(split, INT64) if split else None, axis=axis)


@converter("Split", since=13)
def split_13(b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int) -> list[Value]:
    axis, parts = axis_of(axis, x.rank), len(b.wanted_results)
    if split is None or split.size == 0:
        return _split(b, x, axis, [x.shape[axis] // parts] * parts)
    sizes = b.integers(split, "split", least=0, most_elements=parts)
    expect_length(sizes, "split", parts)
    return _split(b, x, axis, sizes)


@converter("Split", since=18)
def split_18(
    b: OnnxBuilder,
    x: Value,
    split: Value | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
) -> list[Value]:
    """Converts Split from opset 18.

    Given neither sizes nor a count, it splits as in opset 13, as ONNX Runtime does.
    """
    if num_outputs is None:
        return split_13(b, x, split, axis=axis)
    if split and split.size != 0:
        raise ModelError("it cannot have both the input split and the attribute num_outputs")
    if num_outputs != len(b.wanted_results):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {len(b.wanted_results)}")
    axis = axis_of(axis, x.rank)
    extent = x.shape[axis]
    usual = ceil_div(extent, num_outputs)
    last = extent - usual * (num_outputs - 1)
    b.require(at_least(last, 0, "a dimension of ", extent, f" does not make {num_outputs} parts"))
    return _split(b, x, axis, [usual] * (num_outputs - 1) + [last])


def _split(b: OnnxBuilder, x: Value, axis: int, sizes: Sequence[Index]) -> list[Value]:
    extent, covered = x.shape[axis], total(sizes)
    b.require(equal(covered, extent, "the parts cover ", covered, " of a dimension of ", extent))
    parts = []
    start: Index = 0
    for size in sizes:
        parts.append(b.slice(x, {axis: (start, 1, size)}))
        start += size
    return parts


@converter("Pad")
def pad_2(b: OnnxBuilder, x: Value, *, pads: Sequence[int], mode: str, value: float) -> Value:
    return pad(b, x, b.constant(pads, INT64), b.constant(value, x.dtype), mode=mode)


@converter("Pad", since=11)
def pad(
    b: OnnxBuilder,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    expect_one_of(mode, "mode", "constant", "reflect", "edge", "wrap")
    padded = axes_of(b.fixed_integers(axes, "axes") if axes else range(x.rank), x.rank)
    widths = b.integers(pads, "pads")
    expect_length(widths, "pads", 2 * len(padded))
    if all(width == 0 for width in widths):
        return x
    before, after = (
        along((0,) * x.rank, padded, side)
        for side in (widths[: len(padded)], widths[len(padded) :])
    )
    if mode == "constant":
        fill = b.scalar(fill, "constant_value") if fill else b.constant(0, x.dtype)
        return b.apply("pad", x, fill, before=before, after=after)
    # Negative widths crop first, so that the border is made from what remains.
    kept: dict[int, _Range] = {}
    for axis in padded:
        start = maximum(-before[axis], 0)
        count = x.shape[axis] - start - maximum(-after[axis], 0)
        b.require(at_least(count, 0, "the pads leave a dimension of ", count))
        kept[axis] = (_named(b, start), 1, _named(b, count))
    before, after = (tuple(_named(b, b.at_least_zero(n)) for n in side) for side in (before, after))
    return b.apply("extend", b.slice(x, kept), before=before, after=after, mode=mode)


@converter("CenterCropPad")
def center_crop_pad(b: OnnxBuilder, x: Value, shape: Value, *, axes: Sequence[int] = ()) -> Value:
    """Converts CenterCropPad, whose function body cannot take the int32 shape the schema allows."""
    chosen = axes_of(axes or range(x.rank), x.rank)
    wanted = b.integers(shape, "the shape", least=0)
    expect_length(wanted, "the shape", len(chosen))
    gains = [size - x.shape[axis] for axis, size in zip(chosen, wanted, strict=True)]
    fronts = [_named(b, maximum(n, 0) // 2) - _named(b, maximum(-n, 0) // 2) for n in gains]
    backs = [gain - front for gain, front in zip(gains, fronts, strict=True)]
    before, after = (along((0,) * x.rank, chosen, side) for side in (fronts, backs))
    return b.apply("pad", x, b.constant(0, x.dtype), before=before, after=after)


def _named(b: OnnxBuilder, size: Index) -> Index:
    """Names a size from data with one symbol.

    A product of sums of maxima would have hundreds of terms.
    """
    return b.define(size) if b.depends_on_data(size) else size
