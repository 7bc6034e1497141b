"""Runs models whose layers go to cuDNN and cuBLAS, and compares them with ONNX Runtime."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import Model, executable_of
from tests.gpu.cuda_caller import CallerStream, counting, on_gpu
from tests.offload.libraries import algorithms
from tests.offload.nvidia.layers import as_type, conv, encoder, product, residual_network
from tests.support.cuda_stand_in import Hooks
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random

pytestmark = pytest.mark.filterwarnings("error")  # A capture that fails only warns.

HALF_TOLERANCES = {np.float16: 2e-3, ml_dtypes.bfloat16: 4e-2}

CONVOLUTIONS = {
    "plain": {},
    "bias, residual and ReLU": {"tail": "bias residual relu"},
    "residual before bias": {"tail": "residual bias"},
    "clip": {"tail": "bias clip"},
    "ReLU alone": {"tail": "relu"},
    "uneven window": {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 2, 1, 0], "tail": "bias"},
    "groups": {"group": 2, "tail": "bias"},
    "depthwise": {"group": 6, "filters": 12},
    "one axis": {"image": (2, 5, 17), "strides": [2], "pads": [2, 0], "tail": "bias relu"},
    "three axes": {"image": (1, 3, 4, 5, 6), "tail": "bias residual relu"},
    "one pixel": {"image": (1, 6, 1, 1), "size": 1, "tail": "bias residual"},
    "computed filters": {"fed_filters": True},
}

PRODUCTS = {
    "plain": {},
    "bias and residual": {"tail": "bias residual"},
    "residual alone": {"tail": "residual"},
    "one row": {"left": (1, 12), "tail": "bias"},
    "one column": {"right": (12, 1)},
    "batches of rows": {"left": (2, 3, 5, 12), "tail": "bias residual"},
    "batches of one row": {"left": (3, 1, 12), "tail": "bias"},
    "batched": {"left": (2, 3, 5, 12), "right": (2, 3, 12, 7), "tail": "scale bias residual"},
    "shared left": {"right": (3, 12, 7), "tail": "bias"},
    "left transposed": {"left": (3, 12, 5), "orders": ([0, 2, 1], None)},
    "right transposed": {"right": (7, 12), "orders": (None, [1, 0])},
    "heads": {"left": (1, 5, 3, 4), "right": (1, 6, 3, 4), "orders": ([0, 2, 1, 3], [0, 2, 3, 1])},
}


def compiled_and_run(model, feeds, target):
    compiled = compile_model(model, tk.Target(target))
    loaded = Model(compiled.package)
    results = loaded.run(feeds)
    # Later runs are captured and then replayed, so they must not keep the first run's data.
    loaded.run({name: np.zeros_like(x) for name, x in feeds.items()})
    assert_matches(loaded.run(feeds), results, 0)
    return compiled, results


def libraries_of(compiled):
    """Where each node runs, leaving out the copies between layouts."""
    return {each.library for each in compiled.placements}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution(case, cuda):
    model, feeds = conv(**CONVOLUTIONS[case])
    compiled, results = compiled_and_run(model, feeds, cuda)
    assert libraries_of(compiled) == {"cudnn"}
    assert_matches(results, onnx_runtime(model, feeds))


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product(case, cuda):
    model, feeds = product(**PRODUCTS[case], fed_right=True)
    compiled, results = compiled_and_run(model, feeds, cuda)
    assert algorithms(compiled) == ["cublas"]
    assert_matches(results, onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    "order", [[0, 1, 3, 2], [0, 2, 1, 3], [1, 0, 2, 3], [2, 3, 0, 1], [3, 2, 1, 0], [0, 3, 1, 2]]
)
@pytest.mark.parametrize("batch", [1, 4])
def test_any_transposition_is_read_in_place_or_copied(order, batch, cuda):
    shape = tuple(np.array([batch, 2, 3, 5])[np.argsort(order)].tolist())
    model, feeds = product(shape, (5, 7), orders=(order, None))
    compiled, results = compiled_and_run(model, feeds, cuda)
    assert "cublas" in algorithms(compiled)
    assert_matches(results, onnx_runtime(model, feeds))


NETWORKS = {
    "residual": (residual_network, {"cudnn": 4, "cublas": 1}),
    "encoder": (encoder, {"cublas": 6}),
    "batched encoder": (lambda: encoder(batch=2), {"cublas": 6}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name, cuda):
    (model, feeds), least = NETWORKS[name][0](), NETWORKS[name][1]
    compiled, results = compiled_and_run(model, feeds, cuda)
    assert all(algorithms(compiled).count(library) >= n for library, n in least.items())
    assert_matches(results, onnx_runtime(model, feeds))


@pytest.mark.parametrize("dtype", HALF_TOLERANCES)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_16_bit_network_is_multiplied_in_16_bits(name, dtype, cuda):
    model, feeds = as_type(*NETWORKS[name][0](), dtype)
    compiled, (result,) = compiled_and_run(model, feeds, cuda)
    layers = [x for x in compiled.package.manifest.calls if x.algorithm in ("cudnn", "cublas")]
    assert len(layers) >= 4 and {x.arithmetic for x in layers} == {np.dtype(dtype).name}
    expected = onnx_runtime(*as_type(model, feeds, np.float32))
    assert result.dtype == dtype
    assert_matches([result.astype(np.float32)], expected, HALF_TOLERANCES[dtype])


@pytest.mark.parametrize("tail", ["", "bias", "bias residual relu", "bias clip"])
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_nan_and_infinity_reach_only_their_own_windows(tail, precision, cuda):
    model, feeds = conv((1, 16, 12, 12), 16, tail=tail)
    feeds["x"][0, 3, 2, 2], feeds["x"][0, 5, 8, 8] = np.nan, np.inf
    _, results = compiled_and_run(model, feeds, f"{cuda} -precision={precision}")
    assert np.isnan(results[0]).sum() == 16 * 9
    expected = tk.compile(model, "llvm -winograd=0").run(feeds)
    assert_matches(results, expected, 2e-3 if precision == "fast" else None)


@pytest.mark.parametrize("layer", [conv, product])
def test_only_fast_precision_allows_tf32(layer, stand_ins, cuda):
    model, feeds = layer()
    (expected,) = onnx_runtime(model, feeds)

    def error(target):
        return np.abs(tk.compile(model, target).run(feeds)[0] - expected).max() / expected.max()

    assert error(cuda) < 1e-6 and 1e-5 < error(f"{cuda} -precision=fast") < 2e-3


def test_a_saved_model_runs_from_several_threads(cuda, tmp_path):
    model, feeds = residual_network(8)
    tk.compile(model, cuda).save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    inputs = [{"x": random(*feeds["x"].shape, seed=seed)} for seed in range(12)]
    with ThreadPoolExecutor(3) as threads:
        for each, results in zip(inputs, threads.map(loaded.run, inputs), strict=True):
            assert_matches(results, onnx_runtime(model, each))


def test_a_model_has_one_handle_of_each_library_and_leaves_nothing(stand_ins, cuda):
    def counts(what):
        return [stand_ins.count(library, what) for library in ("cudnn", "cublas")]

    gc.collect()
    handles, descriptors, layers = counts("Handles"), counts("Descriptors"), counts("LayersRun")
    model, feeds = residual_network(8)
    compiled = tk.compile(model, cuda)
    compiled.run(feeds)
    held = counts("Descriptors")
    for _ in range(3):
        compiled.run(feeds)
    assert counts("Handles") == [n + 1 for n in handles] and counts("Descriptors") == held
    assert counts("LayersRun") == [layers[0] + 4 * 4, layers[1] + 4]
    del compiled
    gc.collect()
    assert (counts("Handles"), counts("Descriptors")) == (handles, descriptors)


def test_each_context_has_handles_of_its_own(cuda):
    driver, context, (model, feeds) = (
        ctypes.CDLL("libcuda.so.1"),
        ctypes.c_void_p(),
        residual_network(8),
    )
    compiled, expected = tk.compile(model, cuda), onnx_runtime(model, feeds)
    assert_matches(compiled.run(feeds), expected)
    assert not driver.cuCtxCreate_v4(ctypes.byref(context), None, 0, 0)
    try:
        assert_matches(compiled.run(feeds), expected)
    finally:
        assert not driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    assert_matches(compiled.run(feeds), expected)


def test_a_layer_inside_a_branch(cuda):
    model, feeds = conv(tail="bias relu")
    body = helper.make_graph(model.graph.node, "then", [], model.graph.output)
    other = helper.make_graph([node("Neg", "x", "n")], "else", [], [ValueInfoProto(name="n")])
    constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    feeds["flag"] = np.array(True)
    choice = node("If", "flag", "y", then_branch=body, else_branch=other)
    model = make_model([choice], feeds, "y", constants)
    compiled = compile_model(model, tk.Target(cuda))
    assert "cudnn" in algorithms(compiled)
    assert_matches(Model(compiled.package).run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize(("layer", "library"), [(conv, "cudnn"), (product, "cublas")])
def test_a_library_without_a_kernel_fails_the_run(layer, library, stand_ins, cuda, monkeypatch):
    gc.collect()
    descriptors, (model, feeds) = stand_ins.count(library, "Descriptors"), layer()
    compiled = tk.compile(model, cuda)
    monkeypatch.setenv("STAND_IN_HAS_NO_KERNELS", "1")
    with pytest.raises(tk.TensorkilnError, match=f"{library} failed: it has no kernel for this"):
        compiled.run(feeds)
    assert stand_ins.count(library, "Descriptors") == descriptors
    monkeypatch.delenv("STAND_IN_HAS_NO_KERNELS")
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


def test_the_libraries_calls_are_replayed_and_timed_as_launches(stand_ins, cuda):
    (model, feeds), stream = residual_network(8), CallerStream()
    compiled, tensors = tk.compile(model, cuda), on_gpu(feeds, stream=stream.handle)
    for _ in range(2):
        np.asarray(compiled.run(tensors, stream=stream)[0])
    with counting(Hooks()) as grown:
        results = compiled.run(tensors, stream=stream)
    assert grown == {"graph launches": 1}
    assert_matches(list(map(np.asarray, results)), onnx_runtime(model, feeds))
    clock = executable_of(compiled).time_calls(feeds)
    assert (clock > 0).all() and executable_of(compiled).launches == 4 * len(clock)
