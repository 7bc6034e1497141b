"""Each fault that random graphs, or reading the passes, turned up: as a small graph of its own."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import check, ints, make_model, node, random, run_anywhere


@pytest.mark.parametrize("layer", ["MatMul", "Conv"])
def test_a_layer_that_a_constant_condition_leaves_unread(layer, target):
    feeds = {"x": random(2, 3, 4, 3)}
    constants = {"w": random(2, 3, 3, 3), "never": np.array(False), "other": np.float32(2)}
    nodes = [node(layer, "x w", "unread"), node("Where", "never unread other", "y")]
    check(make_model(nodes, feeds, constants=constants), feeds, target)


@pytest.mark.parametrize("shape", [("a", "b", "c", 1, 1), ("a", 7, "b", 1, 6), ("a", "b", 5, 6)])
@pytest.mark.parametrize("epilogue", ["Identity", "Relu"])
def test_a_product_whose_rows_span_several_open_dimensions(shape, epilogue, target):
    feeds = {"x": random(*({"a": 4, "b": 3, "c": 5}.get(extent, extent) for extent in shape))}
    nodes = [node("MatMul", "x w", "p"), node(epilogue, "p", "y")]
    model = make_model(nodes, feeds, constants={"w": random(shape[-1], 8)}, shapes={"x": shape})
    check(model, feeds, target)


def test_proofs_about_a_transposed_product_of_open_size_come_to_an_end(target):
    feeds = {"x": random(9, 5, 97, 1)}
    nodes = [node("Transpose", "x", "t", perm=[3, 1, 0, 2]), node("MatMul", "t w", "y")]
    shapes = {"x": ("n", 5, 97, 1)}
    check(make_model(nodes, feeds, constants={"w": random(97, 17)}, shapes=shapes), feeds, target)


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize(("op_type", "function"), [("Add", np.add), ("Sub", np.subtract)])
def test_adding_zero_leaves_the_sign_that_arithmetic_gives(op_type, function, zero, target):
    x, zero = np.array([0.0, -0.0], np.float32), np.float32(zero)
    model = make_model([node(op_type, "x zero", "y")], {"x": x}, constants={"zero": zero})
    (y,) = run_anywhere(tk.compile(model, target), {"x": x})
    np.testing.assert_array_equal(np.signbit(y), np.signbit(function(x, zero)))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pads_from_data_on_every_axis_compile_promptly(mode, target):
    feeds = {"x": random(2, 3, 4, 5), "pads": ints(1, 0, 2, 1, 0, 1, 1, 3)}
    expected = np.pad(feeds["x"], feeds["pads"].reshape(2, 4).T, mode)
    model = make_model([node("Pad", "x pads", "y", mode=mode)], feeds)
    check(model, feeds, target, expected=[expected])
