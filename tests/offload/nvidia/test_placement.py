"""What goes to cuDNN and cuBLAS, and the reason for all that does not. Nothing is built or run."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import prepare_model
from tensorkiln.offload import registry
from tensorkiln.pipeline import form_kernels
from tensorkiln.runtime import shared_libraries
from tensorkiln.strategy.placement_report import placements_in
from tensorkiln.strategy.select import select
from tests.offload.nvidia.layers import HOPPER, as_type, conv, encoder, product, residual_network
from tests.support.models import Fed, ints, make_model, node, random, single_node
from tests.support.tools import needs_nvrtc

pytestmark = needs_nvrtc


def placements(model, text=HOPPER):
    prepared = prepare_model(model, tk.Target(text))
    fused = form_kernels(prepared.graph, prepared.target, libraries=prepared.target.libs)
    return placements_in(select(fused, prepared.target), prepared.target)


def dequantised():
    constants = {"codes": random(96, 64, dtype=np.int8), "scale": np.float32(0.1)}
    nodes = [node("DequantizeLinear", "codes scale", "w"), node("MatMul", "x w", "y")]
    return make_model(nodes, feeds := {"x": random(4, 96)}, "y", constants), feeds


def widened_weights():
    nodes = [node("Cast", "half", "w", to=1), node("MatMul", "x w", "y")]
    constants = {"half": random(96, 64, dtype=np.float16)}
    return make_model(nodes, feeds := {"x": random(4, 96)}, "y", constants), feeds


def open_rows():
    return single_node("MatMul", Fed(random(4, 6), ("n", 6)), random(6, 5))


def uneven_batches():
    return product((2, 1, 5, 12), (1, 3, 12, 7), fed_right=True)


@pytest.mark.parametrize(
    ("case", "operator", "library", "reason"),
    [
        (product(tail="bias relu"), "max", "cublas", "its ReLU is not documented to keep NaN"),
        (product(tail="tanh"), "tanh", "cublas", "no pattern matches"),
        (product((5, 1), (1, 7), fed_right=True), "matmul", "cublas", "it adds nothing up"),
        (uneven_batches(), "matmul", "cublas", "not evenly spaced"),
        (as_type(*product(), np.float64), "matmul", "cublas", "not float64"),
        (dequantised(), "matmul", "cublas", "is stored in a narrow form"),
        (widened_weights(), "matmul", "cublas", "stored as float32 and float16"),
        (open_rows(), "matmul", "cublas", "give input shapes"),
        (conv(tail="residual"), "add", "cudnn", "a residual only together with a bias"),
        (conv(tail="relu residual"), "add", "cudnn", "it has no add in this place"),
        (conv(tail="scale", fed_filters=True), "div", "cudnn", "it fuses no scale"),
        (conv((1, 2, 3, 3, 3, 3)), "conv", "cudnn", "over 3 spatial axes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_decline_has_its_reason_and_our_kernel_runs_on_the_gpu(case, operator, library, reason):
    (found,) = (x for x in placements(case[0]) if x.operator == operator)
    assert found.library == "cuda" and reason in found.declines[library]


def test_a_16_bit_convolution_is_rounded_only_for_a_library_that_then_takes_it():
    model, _ = as_type(*conv((1, 48, 6, 6), 48, tail="bias tanh"), np.float16)

    def casts(text):
        return [x.library for x in placements(model, text) if x.operator == "cast"].count

    assert (casts(HOPPER)("cudnn"), casts(HOPPER)("cuda")) == (1, 1)
    assert casts("cuda -arch=sm_90 -libs=cublas")("cuda") == 1
    assert {x.library for x in placements(model) if x.operator in ("conv", "add")} == {"cudnn"}


def test_a_16_bit_attention_stays_one_kernel_and_the_dense_layers_have_their_biases():
    found = placements(as_type(*encoder(), np.float16)[0])
    first, second = (x for x in found if x.operator == "matmul" and x.library == "cuda")
    assert first.region == second.region and "our kernel fuses it" in first.declines["cublas"]
    assert sum(x.operator == "add" and x.library == "cublas" for x in found) == 7
    sizes = Counter(x.region for x in found)
    assert all(sizes[x.region] > 1 for x in found if x.operator == "decode"), "a kernel only widens"


def test_a_16_bit_residual_of_a_float32_result_is_widened_by_the_kernel_that_follows():
    constants = {"first": random(128, 128), "second": random(128, 128, seed=1), "gain": random(128)}
    nodes = [node("MatMul", "x first", "a"), node("MatMul", "a second", "b")]
    nodes += [node("Add", "a b", "c"), node("LayerNormalization", "c gain", "y")]
    model = make_model(nodes, feeds := {"x": random(4, 128)}, "y", constants)
    found = placements(as_type(model, feeds, np.float16)[0])
    assert [x.library for x in found if x.operator == "matmul"] == ["cublas"] * 2
    assert len({x.region for x in found}) == 3


def test_inspect_says_what_runs_where(cli):
    model, _ = conv(tail="bias relu tanh")
    model.graph.node.append(node("TopK", "t3 k", "best places"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(ints(2), "k"))
    model.graph.output[0].name = "best"
    onnx.save(model, "model.onnx")
    outcome = cli("inspect", "model.onnx", "--target", HOPPER, "--offloads", "--json")
    report = json.loads(outcome.stdout)
    assert report["regions"]["cudnn"] == 1 and report["regions"]["cublas"] == 0
    nodes = {x["operator"]: (x["library"], x["declines"]) for x in report["nodes"]}
    unmatched = dict.fromkeys(("cudnn", "cublas"), "no pattern matches")
    assert nodes["conv"] == nodes["max"] == ("cudnn", {})
    assert nodes["tanh"] == ("cuda", unmatched)
    assert nodes["top_k"] == (None, unmatched | {"cuda": "sorting"})


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(shared_libraries, "_candidates", lambda *_: ())
    registry.backend_for.cache_clear()
    with pytest.raises(tk.TensorkilnError, match=r"-libs=cudnn: .*tensorkiln\[cuda-libraries\]"):
        tk.compile(residual_network()[0], HOPPER)
