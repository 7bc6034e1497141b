import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.ops.packed import PACKED_FORMATS
from tests.support.models import Fed, check, import_model, random, reference, single_node

f32, u8, i8 = np.float32, np.uint8, np.int8


def scales(*shape):
    return np.asarray(np.abs(random(*shape)) / 50 + 0.01, f32)


def codes(*shape, dtype=u8):
    return random(*shape, dtype=dtype)


def test_ties_go_to_even_before_the_zero_point_is_added(target):
    x = f32([1, 3, 5, -1, -3, 1e30, -1e30, np.inf, -np.inf])
    model, feeds = single_node("QuantizeLinear", Fed(x), f32(2), i8(1))
    check(model, feeds, target, expected=[i8([1, 3, 3, 1, -1, 127, -128, 127, -128])])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int4", "uint2"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((7,), {"axis": -2}), ((2, 3, 19), {"axis": 1, "block_size": 3})],
)
def test_each_granularity(target, dtype, shape, attributes):
    x, scale, zero = random(2, 7, 19), scales(*shape) * f32(9), (codes(*shape) % 3).astype(dtype)
    declared = (2, "n", 19)
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        model, feeds = single_node(op_type, Fed(x, declared), scale, zero, opset=25, **attributes)
        check(model, feeds, target, oracle=reference, tolerance=0)
        (x,) = reference(model, feeds)


def test_weights_stay_integers_in_the_graph():
    model, _ = single_node("DequantizeLinear", codes(4, 4), f32(0.5))
    assert [node.op.name for node in import_model(model).nodes] == ["dequantise"]


@pytest.mark.parametrize(
    ("operands", "attributes", "message"),
    [
        ([scales(4)], {}, "cannot be broadcast"),
        ([scales(2, 3)], {"block_size": 2}, "dimension of 3 in place of 2"),
        ([f32(1), u8(0)], {"output_dtype": 3}, "the zero point is uint8"),
        ([f32(1)], {"output_dtype": 1}, "not a quantised type"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(operands, attributes, message):
    model, _ = single_node("QuantizeLinear", Fed(random(2, 3)), *operands, **attributes)
    with pytest.raises(tk.TensorkilnError, match=message):
        import_model(model)


def test_dynamic_ranges_include_zero_and_may_be_empty(target):
    model, _ = single_node("DynamicQuantizeLinear", Fed(random(3, 5), ("n", 5)), results=3)
    arrays = [random(9, 5), np.abs(random(3, 5)), -np.abs(random(3, 5)), np.zeros((2, 5), f32)]
    check(model, [{"x0": x} for x in arrays], target, tolerance=0)


@pytest.mark.parametrize(("left", "right"), [(u8, i8), (i8, u8)])
def test_integer_products_are_exact_with_zero_points_for_rows_and_columns(target, left, right):
    x, y = codes(2, 9, 700, dtype=left), codes(700, 21, dtype=right)
    x_zero, y_zero = codes(9, dtype=left), codes(21, dtype=right)
    model, feeds = single_node("MatMulInteger", Fed(x, ("n", 9, 700)), y, Fed(x_zero), y_zero)
    wanted = (np.int32(x) - x_zero[:, None]) @ (np.int32(y) - y_zero)
    check(model, feeds, target, expected=[wanted])


def test_padding_counts_as_the_zero_point(target):
    x, w, w_zero = codes(2, 4, 7, 6), codes(6, 2, 3, 3, dtype=i8), codes(6, dtype=i8)
    window = {"pads": [1, 2, 0, 1], "strides": [2, 1], "group": 2}
    centred = np.float64(x) - 200, np.float64(w) - w_zero[:, None, None, None]
    (wanted,) = reference(*single_node("Conv", Fed(centred[0]), centred[1], **window))
    model, feeds = single_node("ConvInteger", Fed(x), w, Fed(u8(200)), w_zero, **window)
    check(model, feeds, target, expected=[np.int32(wanted)])


def test_quantised_layers(target):
    weights = codes(6, 3, 3, 3, dtype=i8), scales(6), np.zeros(6, i8)
    image, bias = (Fed(codes(1, 3, 8, 9)), f32(0.03), u8(120)), np.int32(codes(6)) * 40
    model, feeds = single_node(
        "QLinearConv", *image, *weights, f32(0.4), u8(99), bias, pads=[1] * 4
    )
    check(model, feeds, target, oracle=reference)
    weights = codes(9, 5, dtype=i8), scales(5), codes(5, dtype=i8)
    model, feeds = single_node("QLinearMatMul", *image, *weights, f32(0.4), u8(99))
    check(model, feeds, target, oracle=reference)


@pytest.mark.parametrize(
    "name",
    [n if "q4" in n else pytest.param(n, marks=pytest.mark.full) for n in PACKED_FORMATS],
)
def test_packed_blocks_of_arbitrary_bytes(target, name):
    packed = PACKED_FORMATS[name]
    attributes = {"format": name, "shape": [20, 2 * packed.elements], "opset": 29}
    model, feeds = single_node("DequantizePacked", Fed(codes(40 * packed.bytes)), **attributes)
    check(model, feeds, target, oracle=reference, tolerance=0)


def test_packed_formats_with_codebooks_are_refused():
    attributes = {"format": "gguf:iq1_s", "shape": [256], "opset": 29}
    with pytest.raises(tk.TensorkilnError, match="'gguf:iq1_s' is not one of"):
        import_model(single_node("DequantizePacked", Fed(codes(50)), **attributes)[0])
