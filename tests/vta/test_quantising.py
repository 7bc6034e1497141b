import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantise.calibration import measure
from tensorkiln.runtime.model import package_of
from tests.support.models import (
    Fed,
    assert_matches,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)
from tests.vta.models import CALIBRATION, FEEDS, network

STACKED = np.concatenate([feeds["x"] for feeds in CALIBRATION])


def quantised(compiled):
    return {x.node.split("'")[1]: x for x in package_of(compiled).manifest.quantised}


def test_the_stem_and_the_classifier_stay_float_and_the_rest_is_shifts():
    compiled = tk.compile(network(), calibration=CALIBRATION)
    assert_matches(compiled.run(FEEDS), onnx_runtime(network(), FEEDS), 5e-2)
    layers = quantised(compiled)
    assert list(layers) == ["first", "second", "third", "hidden"]
    assert all(
        np.log2(x.scale) % 1 == 0 and 0 < x.weight_error < x.error < 0.05 for x in layers.values()
    )
    assert layers["hidden"].error > layers["first"].error
    calls = package_of(compiled).manifest.calls
    assert " ".join(next(x for x in calls if "Conv 'third'" in x.nodes).operators).endswith(
        "integer_conv add shr max min cast"
    )


@pytest.mark.parametrize(
    ("names", "left"),
    [([], "stem first second third hidden y"), (["MatMul", "Conv:1", "third"], "stem second")],
)
@pytest.mark.gate
def test_float_layers_replaces_the_default(names, left):
    compiled = tk.compile(network(), calibration=CALIBRATION, float_layers=names)
    assert list(quantised(compiled)) == left.split()
    assert_matches(compiled.run(FEEDS), onnx_runtime(network(), FEEDS), 5e-2)


@pytest.mark.parametrize("given", [{"x": STACKED}, {"x": STACKED[:, None]}, iter(CALIBRATION)])
def test_samples_may_be_stacked(given):
    expected = tk.compile(network(), calibration=CALIBRATION).run(FEEDS)
    assert_matches(tk.compile(network(), calibration=given).run(FEEDS), expected, 0)


@pytest.mark.gate
def test_a_cpu_keeps_open_dimensions_and_vta_takes_the_samples():
    on_cpu, on_vta = (
        tk.compile(network("n"), x, calibration={"x": STACKED}) for x in ("llvm", "vta")
    )
    assert (on_cpu.inputs[0].shape[0], on_vta.inputs[0].shape[0]) == ("n", 1)
    assert_matches(on_cpu.run({"x": STACKED}), onnx_runtime(network("n"), {"x": STACKED}), 5e-2)


def test_a_listed_sample_is_never_cut():
    feeds = {"x": random(7, 20), "shift": random(5)}
    nodes = [node("MatMul", "x w", "p"), node("Sub", "p shift", "y")]
    model = make_model(nodes, feeds, constants={"w": random(20, 5)}, shapes={"x": ("n", 20)})
    compiled = tk.compile(model, "vta", calibration=[feeds], float_layers=[])
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds), 5e-2)


def dense(weights, x, bias=0):
    constants = {"w": weights, "b": np.broadcast_to(np.float32(bias), weights.shape[1])}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Relu", "q", "y")]
    model = make_model(nodes, {"x": x}, constants=constants)
    compiled = tk.compile(model, calibration=[{"x": x}], float_layers=[])
    return compiled.run({"x": x})[0], onnx_runtime(model, {"x": x})[0], compiled


def test_each_channel_has_its_own_shift():
    """The second filter's weights would all round to zero at the first one's scale."""
    x, weights = random(64, 33), np.zeros((33, 2), np.float32)
    x[:, 0], weights[0, 0], weights[1:, 1] = 0, 1000, random(32)
    assert_matches(*([each] for each in dense(weights, x)[:2]), 3e-2)


def test_the_bias_takes_back_what_rounding_adds_on_average():
    """Every small weight rounds down by a third of its value."""
    x, weights = np.abs(random(64, 200)), np.full((200, 1), 1.49 / 64, np.float32)
    weights[0] = 1.9
    found, expected, _ = dense(weights, x)
    assert abs(found.mean() / expected.mean() - 1) < 0.01


def test_a_layer_that_one_scale_cannot_serve_gives_a_warning():
    x, weights = random(64, 9), random(9, 4)
    x[:, 0], weights[0] = 1000, 0
    with pytest.warns(UserWarning, match=r"MatMul for 'p' is \d+% off"):
        dense(weights, x)


def test_a_rare_outlier_is_clipped():
    """Steps of 1/4 would hold it. The squared error is 1042 then, 261 at 1/8 and 138 at 1/16."""
    x = random(1, 200_000)
    x[0, 0] = 16.5
    assert measure([("x", 0)], lambda: iter([{"x": x}]))["x", 0].exponent == 4


@pytest.mark.parametrize(
    ("scale", "bias"), [(1e-12, 0), (1e12, 0), (0, 3), (1, [0, -1e30, 0]), (1, 1e9)]
)
def test_extreme_values_do_not_overflow(scale, bias):
    found, expected, _ = dense(random(40, 3) * np.float32(scale), random(30, 40), bias)
    assert_matches([found], [expected], 3e-2)


@pytest.mark.parametrize("gain", [1e-5, 1, 1e5])
def test_a_residual_of_any_size_is_added_on_the_accelerator(gain):
    feeds = {"x": random(9, 20), "skip": random(9, 24) * np.float32(gain)}
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "skip p", "q"),
        node("Clip", "q low high", "y"),
    ]
    constants = {
        "w": random(20, 24),
        "low": np.float32(-3 * max(gain, 1)),
        "high": np.float32(6 * max(gain, 1)),
    }
    model = make_model(nodes, feeds, constants=constants)
    compiled = tk.compile(model, "vta", calibration=[feeds], float_layers=[])
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds), 5e-2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"calibration": []}, "no samples"),
        ({"calibration": "data.npz"}, "a list of dicts of inputs, not str"),
        ({"calibration": [STACKED]}, "In the calibration data"),
        ({"calibration": [{"image": STACKED}]}, "no input 'image'"),
        ({"calibration": {"x": STACKED[:, :2]}}, r"calibration data: .*\[1, 2, 8, 8\]"),
        ({"calibration": [FEEDS, {"x": FEEDS["x"] * np.nan}]}, "sample 1, Relu 'a' is not finite"),
        ({"calibration": CALIBRATION, "float_layers": "Conv"}, "a list of names"),
        ({"calibration": CALIBRATION, "float_layers": ["Conv", "MatMul"]}, "no layer to quantise"),
        ({"float_layers": []}, "no effect without calibration"),
    ],
)
def test_bad_calibration_is_refused(arguments, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        tk.compile(network(), **arguments)


def test_a_model_that_compiles_at_its_first_run_is_refused():
    model, feeds = single_node("ReduceSum", Fed(random(2, 3)), Fed(np.array([0])), keepdims=0)
    with pytest.raises(tk.TensorkilnError, match="cannot be quantised or placed until"):
        tk.compile(model, calibration=[feeds])
