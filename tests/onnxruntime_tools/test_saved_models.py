"""What ONNX Runtime's optimisers and quantisers make of three networks, in each of their modes."""

import platform
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
import pytest

from tensorkiln.from_onnx import compile_model
from tensorkiln.passes.integer_layers import integer_layers
from tests.onnxruntime_tools import networks, tools
from tests.support.interpreter import interpret
from tests.support.models import (
    assert_matches,
    compile_for,
    import_model,
    make_model,
    node,
    onnx_runtime,
    random,
)

pytestmark = pytest.mark.filterwarnings("ignore:ONNX Runtime laid out")

FLOAT32, FLOAT16, QUANTISED = 1e-4, 2e-3, 5e-2
PRODUCTS = {"matmul", "conv", "integer_matmul", "integer_conv"}
OPTIMISERS = {
    **{
        n: partial(tools.session_optimiser, level=n) for n in ("basic", "extended", "layout", "all")
    },
    "transformers": tools.transformer_optimiser,
    "lengths": partial(tools.transformer_optimiser, lengths=True),
    "multi-head": partial(tools.transformer_optimiser, multi_head=True),
    "float16": partial(tools.transformer_optimiser, float16=True),
    "multi-head-float16": partial(tools.transformer_optimiser, multi_head=True, float16=True),
}
CHANNELS = {"": False, "-per-channel": True}
TYPES = ("u8", "s8"), ("u8", "u8"), ("s8", "s8")
DYNAMIC = {
    f"dynamic-{weights}{suffix}": {"weights": weights, "per_channel": each}
    for weights in ("s8", "u8")
    for suffix, each in CHANNELS.items()
}
STATIC = {
    f"{form}-{x}{w}{suffix}": {"form": form, "codes": x, "weights": w, "per_channel": each}
    for form in ("QOperator", "QDQ")
    for x, w in TYPES
    for suffix, each in CHANNELS.items()
}

EVERYDAY = {
    "bert transformers dynamic-s8": "QAttention QEmbedLayerNormalization",
    "bert QOperator-u8s8": "QLinearSoftmax QLinearAdd",
    "cnn all": "FusedGemm ReorderInput ReorderOutput",
    "cnn QOperator-u8s8 all": "QLinearConcat QLinearSigmoid QLinearLeakyRelu QLinearAveragePool",
    "lstm dynamic-s8": "DynamicQuantizeLSTM",
}
"""A network and the tools that it goes through, then operators that they must have written."""
OTHERS = {
    **{f"{net} {level}": "" for net in ("bert", "cnn", "lstm") for level in ("basic", "layout")},
    **{f"{net} {mode}": "" for net in ("bert", "cnn", "lstm") for mode in DYNAMIC},
    **{f"cnn {mode}": "" for mode in STATIC},
    **{f"bert {form}-s8s8-per-channel": "" for form in ("QOperator", "QDQ")},
    **{f"lstm {form}-u8s8": "" for form in ("QOperator", "QDQ")},
    "bert extended": "FusedMatMul BiasGelu SkipLayerNormalization",
    "bert all": "FusedMatMul",
    "bert transformers": "Attention EmbedLayerNormalization",
    "bert lengths": "Attention",
    "bert multi-head": "MultiHeadAttention",
    "bert float16": "Attention",
    "bert multi-head-float16": "MultiHeadAttention",
    "bert transformers dynamic-u8-per-channel": "QAttention",
    "bert multi-head dynamic-s8": "MultiHeadAttention",
    "bert dynamic-s8 all": "DynamicQuantizeMatMul MatMulIntegerToFloat",
    "bert QDQ-u8s8": "",
    "bert QDQ-u8s8 all": "QLinearSoftmax",
    "cnn extended": "FusedConv FusedGemm",
    "cnn QDQ-u8s8 extended": "QLinearConcat",
    "cnn QDQ-s8s8-per-channel all": "QGemm",
    "lstm all": "",
    "lstm dynamic-s8 all": "DynamicQuantizeLSTM",
}
WITH_OPEN_SIZES = {
    "bert QOperator-s8s8-per-channel",
    "bert transformers dynamic-u8-per-channel",
    "lstm dynamic-u8-per-channel",
}


def tool(name, feeds):
    if name in STATIC:
        return partial(tools.static_quantiser, samples=map(feeds, range(4)), **STATIC[name])
    return OPTIMISERS.get(name) or partial(tools.dynamic_quantiser, **DYNAMIC[name])


def calls_of(model, target, shapes=None):
    return compile_model(model, target, shapes).package.manifest.calls


@cache
def plain_calls(network, target):
    return calls_of(getattr(networks, network)(), target)


@pytest.mark.parametrize(
    "recipe",
    [*EVERYDAY, *(pytest.param(n, marks=pytest.mark.full) for n in OTHERS if n not in EVERYDAY)],
)
def test_it_matches_onnx_runtime_on_our_fast_kernels(recipe, target, tmp_path):
    network, *steps = recipe.split()
    feeds, is_float16 = getattr(networks, f"{network}_feeds"), "float16" in recipe
    onnx.save(getattr(networks, network)(), plain := tmp_path / "plain.onnx")
    path = tools.apply([tool(step, feeds) for step in steps], plain, tmp_path)
    written = {node.op_type for node in onnx.load(path).graph.node}
    # Which layouts ONNX Runtime chooses depends on the processor.
    excused = set() if platform.machine() == "x86_64" else {"ReorderInput", "ReorderOutput"}
    assert set((OTHERS | EVERYDAY)[recipe].split()) - excused <= written

    is_quantised = not OPTIMISERS.keys() >= set(steps)
    tolerance = QUANTISED if is_quantised else FLOAT16 if is_float16 else FLOAT32
    expected = onnx_runtime(plain if is_float16 else path, feeds(9))
    # Open sizes multiply the code of a quantised layer's long epilogue, and so the test's time.
    is_fixed = is_quantised and recipe not in WITH_OPEN_SIZES
    shapes = {name: x.shape for name, x in feeds(9).items()} if is_fixed else None
    assert_matches(compile_for(path, target, shapes)(feeds(9)), expected, tolerance)

    calls = calls_of(path, target, shapes)
    assert sum(call.algorithm == "attention" for call in calls) == (network == "bert")
    layers = [c for c in calls if c.algorithm != "attention" and PRODUCTS & set(c.operators)]
    assert layers
    assert all(call.algorithm != "generic" for call in layers)
    assert not any(name.startswith("channel") for call in calls for name in call.operators)
    if is_quantised:
        floats = [call for call in layers if {"matmul", "conv"} & set(call.operators)]
        # The static quantiser leaves LSTM nodes alone, and each direction has two products.
        assert len(floats) == (6 if network == "lstm" and steps[0] in STATIC else 0)
    elif not is_float16:
        algorithms = (
            Counter(c.algorithm for c in x) for x in (calls, plain_calls(network, target))
        )
        assert next(algorithms) == next(algorithms)


@pytest.mark.full
@pytest.mark.parametrize(("codes", "weights"), [("u16", "s8"), ("u8", "s4")])
def test_other_widths_use_its_own_quantise_operators(codes, weights, target, tmp_path):
    onnx.save(networks.cnn(), plain := tmp_path / "plain.onnx")
    feeds, path = networks.cnn_feeds(9), tmp_path / "quantised.onnx"
    tools.static_quantiser(plain, path, [feeds], "QDQ", codes, weights, per_channel=True)
    written = {(node.domain, node.op_type) for node in onnx.load(path).graph.node}
    assert ("com.microsoft", "DequantizeLinear") in written
    assert_matches(compile_for(path, target)(feeds), onnx_runtime(path, feeds), QUANTISED)


@pytest.mark.parametrize(("depth", "steps", "fuses"), [(8, 256, 1), (300, 256, 0), (8, 1e5, 0)])
def test_integer_attention_fuses_only_where_floats_are_exact(depth, steps, fuses):
    shapes = {"q": (5, depth), "k": (depth, 7), "v": (7, 6)}
    feeds = {name: random(*shape, dtype=np.uint8) for name, shape in shapes.items()}
    scales = {"fine": 0.01, "coarse": 0.05, "step": 1 / steps}
    constants = {name: np.float32(x) for name, x in scales.items()} | {"zero": np.uint8(100)}
    nodes = [
        node("QLinearMatMul", "q fine zero k fine zero coarse zero", "scores"),
        node("DequantizeLinear", "scores coarse zero", "logits"),
        node("Softmax", "logits", "weights"),
        node("QuantizeLinear", "weights step zero", "p"),
        node("QLinearMatMul", "p step zero v fine zero fine zero", "y"),
    ]
    before = import_model(make_model(nodes, feeds, constants=constants))
    after = integer_layers(before)
    assert sum(each.op.name == "matmul" for each in after.nodes) == 2 * fuses
    assert_matches(interpret(after, feeds.values()), interpret(before, feeds.values()))
