"""Converts operators that read images at coordinates given by data."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import FLOAT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.converters.transposed import bias_of, kernel_of, slides
from tensorkiln.frontend.converters.window import window_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import Index, maximum, product
from tensorkiln.ops.scatter import same_shape


def _expect_shape(b: OnnxBuilder, x: Value, what: str, shape: Sequence[Index]) -> None:
    for requirement in same_shape(what, x.shape, shape):
        b.require(requirement)


@converter("GridSample")
def grid_sample(
    b: OnnxBuilder, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    """Converts GridSample.

    As in PyTorch and ONNX Runtime, padding applies to each tap, and does not move the point.
    """
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    expect_one_of(mode, "mode", "nearest", "linear", "cubic")
    expect_one_of(padding_mode, "padding_mode", "zeros", "border", "reflection")
    expect_rank(x, "the input", 3, or_more=True)
    expect_rank(grid, "the grid", x.rank)
    batch, rank, shape = x.shape[0], x.rank - 2, grid.shape[1:-1]
    _expect_shape(b, grid, "the grid", (batch, *shape, rank))
    source = x
    if mode != "nearest" and x.dtype is not grid.dtype:
        source, grid = b.cast(x, FLOAT64), b.cast(grid, FLOAT64)
    points = []
    for axis, extent in enumerate(x.shape[2:]):
        column = b.slice(grid, {grid.rank - 1: (rank - 1 - axis, 1, 1)})
        shifted = b.apply("add", b.reshape(column, (batch, product(shape))), 1)
        if align_corners:
            points.append(b.apply("mul", b.scaled(shifted, 0.5), extent - 1))
        else:
            points.append(b.scaled(b.apply("sub", b.apply("mul", shifted, extent), 1), 0.5))
    if padding_mode == "reflection":
        padding_mode = "reflect" if align_corners else "symmetric"
    y = b.apply("sample", source, *points, mode=mode, padding=padding_mode)
    return b.reshape(b.cast(y, x.dtype), (*x.shape[:2], *shape))


@converter("AffineGrid")
def affine_grid(b: OnnxBuilder, theta: Value, size: Value, *, align_corners: int) -> Value:
    sizes = b.integers(size, "size", least=0)
    if len(sizes) not in (4, 5):
        raise ModelError(f"size must have length 4 or 5, but has length {len(sizes)}")
    batch, shape, rank = sizes[0], sizes[2:], len(sizes) - 2
    _expect_shape(b, theta, "theta", (batch, rank, rank + 1))

    def column(number: int) -> Value:
        return b.reshape(b.slice(theta, {2: (number, 1, 1)}), (theta.shape[0], *[1] * rank, rank))

    # The terms cancel near the image's centre, so they are added in float64.
    grid = b.cast(column(rank), FLOAT64)
    for axis, extent in enumerate(shape):
        doubled = b.scaled(b.cast(b.positions(extent, trailing=rank - axis), FLOAT64), 2)
        # A lone element has no corners to align, and lies at the centre.
        span = maximum(extent - bool(align_corners), 1)
        steps = b.divided(b.apply("sub", doubled, extent - 1), span)
        term = b.apply("mul", steps, b.cast(column(rank - 1 - axis), FLOAT64))
        grid = b.apply("add", grid, term)
    return b.cast(grid, theta.dtype)


@converter("DeformConv")
def deform_conv(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Value:
    """Samples every tap at every position, and multiplies the weights by those columns."""
    w = kernel_of(b, x, w, kernel_shape)
    window = window_of(x, w.shape[2:], "NOTSET", pads, strides, dilations)
    expect_at_least(1, "group and offset_group", group, offset_group)
    (batch, channels), filters, rank = x.shape[:2], w.shape[0], x.rank - 2
    _expect_shape(b, x, "the input", (batch, w.shape[1] * group, *x.shape[2:]))
    for count, parts in ((filters, group), (channels, offset_group)):
        b.require(equal(count % parts, 0, count, f" channels do not divide into {parts} groups"))
    shape, taps, images = slides(b, x, window), product(window.size), batch * offset_group
    _expect_shape(b, offsets, "the offsets", (batch, offset_group * taps * rank, *shape))

    offsets = b.reshape(offsets, (images, *window.size, rank, *shape))
    points = []
    for axis in range(rank):
        tap = b.positions(window.size[axis], trailing=2 * rank - axis)
        place = b.positions(shape[axis], trailing=rank - 1 - axis)
        start = b.apply("sub", b.scaled(place, window.strides[axis]), window.before[axis])
        regular = b.cast(b.apply("add", start, b.scaled(tap, window.dilations[axis])), x.dtype)
        moved = b.apply("add", regular, b.slice(offsets, {1 + rank: (axis, 1, 1)}))
        points.append(b.reshape(moved, (images, taps * product(shape))))
    x = b.reshape(x, (images, channels // offset_group, *x.shape[2:]))
    columns = b.apply("sample", x, *points, mode="linear", padding="zeros")
    if mask:
        _expect_shape(b, mask, "the mask", (batch, offset_group * taps, *shape))
        columns = b.apply("mul", columns, b.reshape(mask, (images, 1, columns.shape[2])))

    depth = w.shape[1] * taps
    columns = b.reshape(columns, (batch, group, depth, product(shape)))
    y = b.apply("matmul", b.reshape(w, (group, filters // group, depth)), columns)
    y = b.reshape(y, (batch, filters, *shape))
    return b.apply("add", y, bias_of(b, bias, filters, y.rank)) if bias else y


@converter("RoiAlign")
def roi_align(
    b: OnnxBuilder,
    x: Value,
    regions: Value,
    batches: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    mode, transformation = mode.lower(), coordinate_transformation_mode
    expect_one_of(mode, "mode", "avg", "max")
    expect_one_of(
        transformation, "coordinate_transformation_mode", "half_pixel", "output_half_pixel"
    )
    expect_at_least(1, "the output's height and width", output_height, output_width)
    expect_at_least(0, "sampling_ratio", sampling_ratio)
    expect_rank(x, "the input", 4)
    expect_rank(batches, "batch_indices", 1)
    return b.apply(
        "roi_align",
        x,
        regions,
        batches,
        size=(output_height, output_width),
        op="add" if mode == "avg" else "max",
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=transformation == "half_pixel",
    )


@converter("MaxRoiPool")
def max_roi_pool(
    b: OnnxBuilder, x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Value:
    expect_rank(x, "the input", 4)
    expect_rank(regions, "the regions", 2)
    expect_length(pooled_shape, "pooled_shape", 2)
    expect_at_least(1, "pooled_shape", *pooled_shape)
    return b.apply("roi_pool", x, regions, size=tuple(pooled_shape), scale=spatial_scale)
