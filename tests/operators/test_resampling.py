"""Resize, and the operators that sample images at coordinates from data."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import (
    Fed,
    check,
    compile_for,
    import_model,
    ints,
    onnx_runtime,
    random,
    reference,
    single_node,
)

full = pytest.mark.full
IMAGE = ("n", 3, "h", "w")


def floats(*values):
    return np.array(values, np.float32)


def operators_of(model):
    return [node.op.name for node in import_model(model).nodes]


@pytest.mark.parametrize(
    "transformation",
    [
        "half_pixel",
        *(
            pytest.param(name, marks=full)
            for name in (
                "half_pixel_symmetric",
                "pytorch_half_pixel",
                "align_corners",
                "asymmetric",
            )
        ),
    ],
)
@pytest.mark.parametrize(
    "method",
    [
        {"mode": "nearest"},
        {"mode": "linear"},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        pytest.param({"mode": "nearest", "nearest_mode": "ceil"}, marks=full),
        pytest.param({"mode": "linear", "antialias": 1}, marks=full),
        pytest.param({"mode": "cubic", "cubic_coeff_a": -0.5}, marks=full),
    ],
)
@pytest.mark.gate
def test_resize_to_sizes_from_data(target, transformation, method):
    operands = Fed(random(1, 3, 4, 4), IMAGE), None, None, Fed(ints(4, 4))
    attributes = {"axes": [2, 3], "coordinate_transformation_mode": transformation, **method}
    model, _ = single_node("Resize", *operands, **attributes)
    sizes = [((7, 16), (28, 5)), ((8, 8), (1, 8)), ((1, 4), (4, 19))]
    feeds = [{"x0": random(2, 3, *old), "x3": ints(*new)} for old, new in sizes]
    check(model, feeds, target, oracle=reference)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_first_opsets(target, op, opset, mode):
    scales = floats(1, 1, 1.7, 2 if op == "Upsample" else 0.6)
    check(*single_node(op, Fed(random(1, 2, 5, 9)), scales, mode=mode, opset=opset), target)


def test_a_scale_means_the_fraction_that_it_was_rounded_from(target):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check(
        *single_node("Resize", Fed(random(10, 12)), None, floats(0.7, 1 / 3), **attributes), target
    )


def test_whole_factors_are_only_addressing_and_fixed_tables_fold(target):
    operands = Fed(random(1, 3, 5, 6), IMAGE), None, floats(1, 1, 2, 3)
    model, feeds = single_node("Resize", *operands)
    assert operators_of(model) == ["repeat"]
    check(model, feeds, target)
    model, feeds = single_node("Resize", Fed(random(1, 3, 5, 6)), *operands[1:], mode="cubic")
    assert operators_of(model) == ["resample", "resample"]
    check(model, feeds, target)


def test_scales_from_data_keep_nan_in_its_row_and_must_be_positive(target):
    x = floats(1, 3, np.nan, np.nan, 5, 7).reshape(3, 2)
    model, feeds = single_node("Resize", Fed(x), None, Fed(floats(1, 2)), mode="linear")
    expected = floats(1, 1.5, 2.5, 3, *[np.nan] * 4, 5, 5.5, 6.5, 7).reshape(3, 4)
    check(model, feeds, target, expected=[expected])
    run = compile_for(model, target)
    for bad in (0, -1, np.nan, np.inf):
        with pytest.raises(tk.TensorkilnError, match="Resize 'it'"):
            run({**feeds, "x2": floats(1, bad)})


def test_resized_integers_round_and_saturate(target):
    x = random(5, 6, dtype=np.uint8)
    case = single_node("Resize", Fed(x), None, None, ints(11, 13), mode="cubic")
    check(*case, target, oracle=reference)


@pytest.mark.parametrize("align", [0, pytest.param(1, marks=full)])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        ("linear", 2),
        *(pytest.param(*c, marks=full) for c in [("nearest", 3), ("cubic", 2), ("linear", 1)]),
    ],
)
def test_grid_sample(target, mode, rank, padding, align):
    x = Fed(random(2, 3, *(4, 5, 3)[:rank]), ("n", 3, *"dhw"[:rank]))
    grid = Fed(2 * random(2, *(3, 4, 2)[:rank], rank), ("n", *"pqr"[:rank], rank))
    case = single_node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align)
    # The reference moves a cubic point onto the border, which makes its result jump there.
    check(*case, target, oracle=onnx_runtime if mode == "cubic" else reference)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_wild_grid_gives_defined_values(target, padding):
    grid = floats(np.nan, np.inf, -1e30, 0).reshape(1, 4, 1)
    x = np.full((1, 1, 3), 2, np.float32)
    far = {"zeros": [0, 0], "border": [2, 2], "reflection": [np.nan, 2]}[padding]
    case = single_node("GridSample", Fed(x), Fed(grid), padding_mode=padding)
    check(*case, target, expected=[floats(np.nan, *far, 2).reshape(1, 1, 4)])


@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid(target, align):
    model, feeds = single_node(
        "AffineGrid", Fed(random(2, 2, 3)), Fed(ints(2, 3, 5, 9)), align_corners=align
    )
    check(model, [feeds, {**feeds, "x1": ints(2, 1, 2, 3)}], target)


@pytest.mark.gate
def test_deform_conv(target):
    x, w = Fed(random(2, 4, 6, 5), ("n", 4, "h", "w")), random(6, 2, 3, 2)
    offsets, mask = Fed(random(2, 24, 3, 3)), Fed(random(2, 12, 3, 3))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    case = single_node(
        "DeformConv", x, w, offsets, random(6), mask, group=2, offset_group=2, **window
    )
    check(*case, target, oracle=reference)


REGIONS = floats(0, 0, 17, 13, 3.3, 2.1, 9.7, 4.9, -6, -5, 30, 31, 40, 40, 50, 50).reshape(4, 4)


@pytest.mark.parametrize(("mode", "ratio", "opset"), [("avg", 0, 16), ("max", 2, 10)])
def test_roi_align(target, mode, ratio, opset):
    operands = Fed(random(2, 11, 7, 9)), Fed(REGIONS, ("r", 4)), Fed(ints(1, 0, 1, 0), ("r",))
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode}
    model, feeds = single_node(
        "RoiAlign", *operands, sampling_ratio=ratio, opset=opset, **attributes
    )
    check(model, feeds, target)


def test_bad_regions_are_errors(target):
    model, feeds = single_node("RoiAlign", Fed(random(1, 1, 4, 4)), Fed(REGIONS[:1]), Fed(ints(0)))
    run = compile_for(model, target)
    with pytest.raises(tk.TensorkilnError, match="batch index 1 is out of range"):
        run({**feeds, "x2": ints(1)})
    with pytest.raises(tk.TensorkilnError, match="region 0 is far larger"):
        run({**feeds, "x1": floats(0, 0, np.inf, 1e20)[None]})


def test_max_roi_pool(target):
    regions = np.concatenate([floats(1, 0, 1, 0)[:, None], REGIONS], 1)
    operands = Fed(random(2, 11, 7, 9)), Fed(regions)
    check(*single_node("MaxRoiPool", *operands, pooled_shape=[2, 3], spatial_scale=0.5), target)
