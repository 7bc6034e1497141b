"""Converts Resize and Upsample, an axis at a time.

For fixed shapes, the tables fold to constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tensorkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axes_of, expect_length, expect_one_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ir.index import LIMIT, Index, minimum

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TO_NEAREST = ("round_prefer_floor", "round_prefer_ceil")
_OUTWARDS = "floor, or ceil when shrinking"
"""The rounding before opset 11, which left it unstated."""
_MOST_EXACT_DENOMINATOR = 1024


@dataclass(frozen=True)
class _Method:
    mode: str
    transformation: str
    rounding: str
    slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0

    @property
    def repeats(self) -> bool:
        """Says whether growing by a whole factor only repeats each element."""
        if self.transformation in _CENTRED:
            return self.mode == "nearest" and self.rounding in _TO_NEAREST
        from_corner = self.transformation in ("asymmetric", "tf_half_pixel_for_nn")
        return self.mode == "nearest" and from_corner and self.rounding in ("floor", _OUTWARDS)


@dataclass(frozen=True)
class _Axis:
    number: int
    resized: Index
    scale: tuple[Value, Value]
    """A numerator and a denominator, as float64 scalars."""
    factor: int | None = None
    """The scale, if it is known to be whole."""
    is_given: bool = False
    """Whether the model gave the scale in float32, and it does not follow from sizes."""


@converter("Upsample")
def upsample_7(b: OnnxBuilder, x: Value, *, mode: str, scales: Sequence[float]) -> Value:
    return resize_10(b, x, b.constant(scales, FLOAT32), mode=mode)


@converter("Upsample", since=9)
@converter("Resize")
def resize_10(b: OnnxBuilder, x: Value, scales: Value, *, mode: str) -> Value:
    mode = "linear" if mode in ("bilinear", "trilinear") else mode
    expect_one_of(mode, "mode", "nearest", "linear", "cubic")
    method = _Method(mode, "asymmetric", _OUTWARDS)
    return _resized(b, x, _by_scales(b, x, range(x.rank), scales), {}, method)


@converter("Resize", since=11)
def resize(
    b: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    transformation, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    others = ("asymmetric", "align_corners", "tf_half_pixel_for_nn", _CROP)
    expect_one_of(mode, "mode", "nearest", "linear", "cubic")
    expect_one_of(transformation, "coordinate_transformation_mode", *_CENTRED, *others)
    expect_one_of(nearest_mode, "nearest_mode", *_TO_NEAREST, "floor", "ceil")
    expect_one_of(policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    chosen = axes_of(axes or range(x.rank), x.rank)
    scales, sizes = _given(b, scales, sizes), _given(b, sizes, scales)
    if sizes and not scales:
        changes = _by_sizes(b, x, chosen, sizes, policy)
    elif scales and not sizes:
        changes = _by_scales(b, x, chosen, scales)
    else:
        raise ModelError("it must have either scales or sizes")
    regions = {}
    if transformation == _CROP:
        roi = roi or b.constant([0] * len(chosen) + [1] * len(chosen), FLOAT64)
        ends = _elements(b, b.cast(roi, FLOAT64), "roi", 2 * len(chosen))
        regions = {axis: ends[j :: len(chosen)] for j, axis in enumerate(chosen)}
    filtering = (cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value)
    return _resized(b, x, changes, regions, _Method(mode, transformation, nearest_mode, *filtering))


def _given(b: OnnxBuilder, own: Value | None, other: Value | None) -> Value | None:
    """Returns `own`, the scales or the sizes, unless it is empty or must be as `other` is not."""
    if own is None or own.size == 0:
        return None
    if other and other.size != 0 and isinstance(other.size, int) and not isinstance(own.size, int):
        b.require(equal(own.size, 0, "it must have either scales or sizes"))
        return None
    return own


def _elements(b: OnnxBuilder, operand: Value, what: str, length: int) -> list[Value]:
    vector = b.reshape(operand, (operand.size,))
    b.require(equal(vector.size, length, f"{what} must have length {length}, not ", vector.size))
    return [b.reshape(b.slice(vector, {0: (at, 1, 1)}), ()) for at in range(length)]


def _real(b: OnnxBuilder, size: Index) -> Value:
    return b.cast(b.sizes([size], ()), FLOAT64)


def _by_scales(b: OnnxBuilder, x: Value, axes: Sequence[int], scales: Value) -> list[_Axis]:
    """Works out how each axis changes from its scale.

    Sizes are products in float32, as in ONNX Runtime, so that 0.7 of 10 is 7.
    """
    changes = []
    for axis, scale in zip(axes, _elements(b, scales, "scales", len(axes)), strict=True):
        known, extent, factor = scalar_of(scale), x.shape[axis], None
        if known is not None and not 0 < known < LIMIT:
            raise ModelError(f"a scale cannot be {known}")
        ratio = None if known is None else known.as_integer_ratio()
        if ratio and ratio[1] <= _MOST_EXACT_DENOMINATOR:
            resized, factor = extent * ratio[0] // ratio[1], ratio[0] if ratio[1] == 1 else None
        else:
            size = b.sizes([extent], ())
            scaled = b.cast(b.apply("mul", b.cast(size, FLOAT32), scale), INT64)
            scaled = b.apply("select", b.apply("eq", scale, 1), size, scaled)
            valid = b.apply("select", b.apply("lt", 0, scale), scaled, -1)
            (resized,) = b.integers(valid, "the scaled size", least=0)
        fraction = (b.cast(scale, FLOAT64), _real(b, 1))
        changes.append(_Axis(axis, resized, fraction, factor, is_given=True))
    return changes


def _by_sizes(
    b: OnnxBuilder, x: Value, axes: Sequence[int], sizes: Value, policy: str
) -> list[_Axis]:
    wanted = b.integers(sizes, "sizes", least=0)
    expect_length(wanted, "sizes", len(axes))
    pairs = [(new, x.shape[axis]) for new, axis in zip(wanted, axes, strict=True)]
    fractions = [(_real(b, new), _real(b, old)) for new, old in pairs]
    if policy == "stretch":
        factors = [_whole_factor(new, old) for new, old in pairs]
        return list(map(_Axis, axes, wanted, fractions, factors))

    def tighter(p: tuple[Value, Value], q: tuple[Value, Value]) -> tuple[Value, Value]:
        crossed = b.apply("mul", p[0], q[1]), b.apply("mul", q[0], p[1])
        keeps = b.apply("le", *(crossed if policy == "not_larger" else crossed[::-1]))
        return b.apply("select", keeps, p[0], q[0]), b.apply("select", keeps, p[1], q[1])

    scale, changes = reduce(tighter, fractions), []
    for axis, (_, old) in zip(axes, fractions, strict=True):
        exact = b.apply("div", b.apply("mul", old, scale[0]), scale[1])
        (resized,) = b.integers(b.cast(b.apply("add", exact, 0.5), INT64), "the size", least=0)
        changes.append(_Axis(axis, resized, scale))
    return changes


def _whole_factor(new: Index, old: Index) -> int | None:
    factor = 1 if new == old else None if old == 0 else new // old
    return factor if isinstance(factor, int) and factor > 0 and factor * old == new else None


def _resized(
    b: OnnxBuilder, x: Value, changes: list[_Axis], regions: dict[int, list[Value]], method: _Method
) -> Value:
    dtype = x.dtype
    if method.mode != "nearest" and not dtype.is_float:
        if dtype is BOOL:
            raise ModelError(f"bool elements cannot be resized in mode {method.mode}")
        y = _resized(b, b.cast(x, FLOAT64), changes, regions, method)
        return b.cast(b.apply("round", y), dtype)

    factors, outside = [1] * x.rank, []
    # The last axis is the dearest, as its reads are scattered: do it while the tensor is smallest.
    for axis in sorted(changes, key=lambda axis: -axis.number):
        region, extent = regions.get(axis.number, []), x.shape[axis.number]
        if axis.factor == 1 and list(map(scalar_of, region)) in ([], [0, 1]):
            continue
        if axis.factor and method.repeats:
            factors[axis.number] = axis.factor
            continue
        b.require(at_least(extent, minimum(axis.resized, 1), "an empty axis cannot grow"))
        at = b.apply(
            "resize_coordinates",
            *axis.scale,
            *region,
            length=extent,
            resized=axis.resized,
            transformation=method.transformation,
            single_precision=axis.is_given and method.mode == "nearest",
        )
        if method.mode == "nearest":
            x = b.apply("resample_nearest", x, _nearest(b, at, axis, method), axis=axis.number)
        else:
            firsts, weights = _filter(b, at, axis, extent, method)
            x = b.apply("resample", x, firsts, b.cast(weights, dtype), axis=axis.number)
        if region:
            beyond = b.apply("or", b.apply("lt", at, 0), b.apply("lt", extent - 1, at))
            outside.append(b.reshape(beyond, (axis.resized, *[1] * (x.rank - 1 - axis.number))))
    if math.prod(factors) > 1:
        x = b.apply("repeat", x, factors=tuple(factors))
    for beyond in outside:
        x = b.apply("select", beyond, b.cast(b.constant(method.fill, FLOAT32), dtype), x)
    return x


def _nearest(b: OnnxBuilder, at: Value, axis: _Axis, method: _Method) -> Value:
    if method.rounding == "round_prefer_floor":
        whole = b.apply("ceil", b.apply("sub", at, 0.5))
    elif method.rounding == "round_prefer_ceil":
        whole = b.apply("floor", b.apply("add", at, 0.5))
    elif method.rounding == _OUTWARDS:
        shrinks = b.apply("lt", *axis.scale)
        whole = b.apply("select", shrinks, b.apply("ceil", at), b.apply("floor", at))
    else:
        whole = b.apply(method.rounding, at)
    return b.cast(whole, INT64)


def _filter(
    b: OnnxBuilder, at: Value, axis: _Axis, extent: Index, method: _Method
) -> tuple[Value, Value]:
    """Returns the first tap of each element, and the weights as (tap, element)."""
    radius: Index = 1 if method.mode == "linear" else 2
    stretch = _real(b, 1)
    if method.antialias:
        # With no elements to make, the scale may be 0 or have no value.
        has_elements = b.apply("lt", 0, b.sizes([axis.resized], ()))
        inverse = b.apply("max", b.apply("div", *axis.scale[::-1]), 1)
        stretch = b.apply("select", has_elements, inverse, 1)
        reach = b.cast(b.apply("ceil", b.apply("mul", stretch, radius)), INT64)
        (radius,) = b.integers(reach, "the filter's radius", least=1)
    firsts = b.apply("sub", b.apply("floor", at), radius - 1)
    taps = b.apply("add", firsts, b.cast(b.positions(2 * radius, trailing=1), FLOAT64))
    offsets = b.apply("div", b.apply("sub", taps, at), stretch)
    weights = b.apply("resize_weights", offsets, mode=method.mode, slope=method.slope)
    if method.exclude_outside:
        inside = b.apply("and", b.apply("le", 0, taps), b.apply("lt", taps, extent))
        weights = b.apply("select", inside, weights, 0)
    if method.exclude_outside or method.antialias:
        weights = b.apply("div", weights, b.reduce("add", weights, [0]))
    return b.cast(firsts, INT64), weights
