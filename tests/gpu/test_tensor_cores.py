"""Products and attention on tensor cores, against float64 on the same rounded operands."""

import random as choosing

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.space import Space
from tests.gpu.launching import check_schedule
from tests.support.models import (
    Fed,
    assert_matches,
    make_model,
    node,
    onnx_runtime,
    random,
    reference,
    single_node,
)
from tests.tuning.models import choices_of

pytestmark = pytest.mark.cuda

HALF, BRAIN, SINGLE = np.float16, ml_dtypes.bfloat16, np.float32
ROUNDING = {HALF: 1e-3, BRAIN: 8e-3, SINGLE: 1e-3}
"""What rounding the result, or TF32's operands, may cost."""
FLOATS = pytest.mark.parametrize("dtype", ROUNDING, ids=lambda dtype: np.dtype(dtype).name)


def at_precision(target, precision):
    return tk.Target({**target.to_json(), "precision": precision})


def for_type(target, dtype):
    return at_precision(target, "fast") if dtype is SINGLE else target


def algorithms(compiled):
    return [call.algorithm for call in package_of(compiled).manifest.calls]


def check(build, dtype, target, algorithm, sizes=({},)):
    """`build(convert, **size)` gives a model and feeds, whose arrays have passed `convert`."""
    compiled = None
    for size in sizes:
        model, feeds = build(lambda x: x.astype(dtype), **size)
        compiled = compiled or tk.compile(model, for_type(target, dtype))
        assert algorithm in algorithms(compiled)
        (result,) = compiled.run(feeds)
        expected = reference(*build(lambda x: x.astype(dtype).astype(np.float64), **size))
        assert result.dtype == dtype
        assert_matches([result.astype(np.float64)], expected, ROUNDING[dtype])


def conv(x, w, shape=None, **attributes):
    return lambda c: single_node(
        "Conv", Fed(c(random(*x)), shape), c(random(*w)), c(random(w[0])), opset=22, **attributes
    )


def two_convolutions(c):
    feeds = {"x": c(random(2, 8, 9, 7))}
    weights = {"v": c(random(64, 8, 3, 3) / 8), "w": c(random(40, 64, 3, 3) / 24)}
    nodes = [node("Conv", "x v", "a", pads=[1] * 4), node("Relu", "a", "b")]
    nodes.append(node("Conv", "b w", "y", pads=[1, 0, 0, 1], strides=[1, 2]))
    return make_model(nodes, feeds, constants=weights), feeds


def transposed(c, **flags):
    a, b = (
        random(*x[:: -1 if t else 1])
        for x, t in zip([(40, 72), (72, 56)], flags.values(), strict=True)
    )
    return single_node("Gemm", Fed(c(a)), Fed(c(b)), **flags)


PRODUCTS = {
    "whole tiles": lambda c: single_node("MatMul", Fed(c(random(64, 128))), c(random(128, 64))),
    "ragged": lambda c: single_node("MatMul", Fed(c(random(37, 75))), c(random(75, 67))),
    "one row": lambda c: single_node("MatMul", Fed(c(random(1, 2048))), c(random(2048, 33))),
    "three columns": lambda c: single_node("MatMul", Fed(c(random(15, 1600))), c(random(1600, 3))),
    "long": lambda c: single_node("MatMul", Fed(c(random(2, 8200))), c(random(8200, 4))),
    "batches of one row": lambda c: single_node(
        "MatMul", Fed(c(random(16, 1, 96)), ("n", 1, 96)), Fed(c(random(16, 96, 50)), ("n", 96, 50))
    ),
    "batches": lambda c: single_node(
        "MatMul", Fed(c(random(2, 3, 20, 24))), Fed(c(random(3, 24, 40)))
    ),
    "left transposed": lambda c: transposed(c, transA=1, transB=0),
    "right transposed": lambda c: transposed(c, transA=0, transB=1),
}
CONVOLUTIONS = {
    "stem": conv((1, 3, 20, 18), (32, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
    "groups": conv((2, 32, 6, 6), (48 * 2, 16, 3, 3), group=2, dilations=[1, 2], pads=[1] * 4),
    "open and strided": conv((1, 80, 9, 20), (7, 80, 3, 3), (1, 80, "h", 20), strides=[2, 1]),
    "open": conv((2, 16, 7, 9), (288, 16, 1, 1), ("n", 16, "h", "w")),
}


@FLOATS
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product(name, dtype, target):
    check(PRODUCTS[name], dtype, target, "mma_gemm")


@FLOATS
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, dtype, target):
    check(CONVOLUTIONS[name], dtype, target, "mma_conv")


@FLOATS
def test_one_kernel_multiplies_any_sizes(dtype, target):
    def build(c, m, k, n):
        a, b = Fed(c(random(m, k)), ("m", "k")), Fed(c(random(k, n)), ("k", "n"))
        return single_node("MatMul", a, b)

    sizes = [(70, 33, 65), (1, 1, 1), (3, 300, 8), (4, 0, 2)]
    check(build, dtype, target, "mma_gemm", [dict(zip("mkn", x, strict=True)) for x in sizes])


@pytest.mark.unsampled
def test_a_half_model_keeps_its_images_in_16_bits_and_channels_last(target):
    model, feeds = two_convolutions(lambda x: x.astype(HALF))
    compiled = tk.compile(model, target)
    first, second, *_ = package_of(compiled).manifest.calls
    assert first.results == ("float16[2, 64, 9, 7]{0,2,3,1}",)
    assert (second.algorithm, second.arithmetic) == ("mma_conv", "float16")
    expected = reference(*two_convolutions(lambda x: x.astype(HALF).astype(np.float64)))
    assert_matches([compiled.run(feeds)[0].astype(np.float64)], expected, 2e-3)


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_bytes_are_multiplied_exactly(op, left, target):
    is_conv = op == "ConvInteger"
    x, w = ((2, 16, 7, 5), (40, 16, 3, 3)) if is_conv else ((37, 150), (150, 50))
    operands = Fed(random(*x, dtype=left)), random(*w, dtype=np.int8), Fed(np.array(37, left))
    model, feeds = single_node(op, *operands, **({"pads": [1] * 4} if is_conv else {}))
    compiled = tk.compile(model, target)
    assert algorithms(compiled)[0].startswith("mma_")
    assert_matches(compiled.run(feeds), reference(model, feeds))


def test_full_precision_keeps_off_the_tensor_cores(target):
    for dtype, each in ((SINGLE, target), (HALF, at_precision(target, "full"))):
        model, _ = two_convolutions(lambda x, dtype=dtype: x.astype(dtype))
        assert set(algorithms(tk.compile(model, each))) == {"gpu_conv"}


def test_weights_that_are_only_stored_in_16_bits_leave_the_rest_its_range(target):
    feeds, w = {"x": random(32, 256) * 1e6}, random(256, 128).astype(HALF)
    nodes = [node("Cast", "w", "wide", to=onnx.TensorProto.FLOAT), node("Neg", "x", "a")]
    model = make_model([*nodes, node("MatMul", "a wide", "y")], feeds, constants={"w": w})
    compiled = tk.compile(model, at_precision(target, "fast"))
    assert algorithms(compiled) == ["mma_gemm"]
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds), 1e-3)


@pytest.mark.unsampled
def test_what_a_half_model_computes_in_float32_is_not_rounded(target):
    """Rotary embeddings multiply positions, which float16 cannot tell apart, by frequencies."""
    feeds = {"x": random(8, 128).astype(HALF), "positions": np.arange(3001, 3009).reshape(8, 1)}
    constants = {"w": random(128, 128).astype(HALF), "frequencies": random(1, 16)}
    nodes = [node("MatMul", "x w", "y"), node("Cast", "positions", "p", to=onnx.TensorProto.FLOAT)]
    nodes.append(node("MatMul", "p frequencies", "angles"))
    model = make_model(nodes, feeds, "y angles", constants)
    assert_matches(tk.compile(model, target).run(feeds)[1:], reference(model, feeds)[1:])


def test_float32_attention_to_half_tensors_keeps_its_weights_unrounded(target):
    feeds = {name: random(2, 40, 40, seed=n).astype(HALF) for n, name in enumerate("QKV")}
    nodes = [node("Cast", name, name.lower(), to=onnx.TensorProto.FLOAT) for name in feeds]
    nodes += node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")
    model = make_model(nodes, feeds)
    assert_matches(tk.compile(model, target).run(feeds), reference(model, feeds))


def test_a_small_layer_and_a_test_for_nan_keep_a_half_model_on_the_tensor_cores(target):
    def build(c):
        feeds = {"x": c(random(70, 512))}
        constants = {"w": c(random(512, 32) / 40), "small": c(random(32, 64) / 6)}
        nodes = [node("MatMul", "x w", "q"), node("MatMul", "q small", "v")]
        nodes += node("Transpose", "q", "k"), node("MatMul", "q k", "s"), node("Softmax", "s", "p")
        nodes += node("IsNaN", "p", "unseen"), node("Where", "unseen zero p", "kept")
        nodes.append(node("MatMul", "kept v", "y"))
        return make_model(nodes, feeds, constants={**constants, "zero": c(np.zeros(()))}), feeds

    model, feeds = build(lambda x: x.astype(HALF))
    compiled = tk.compile(model, target)
    assert algorithms(compiled) == ["mma_gemm", "mma_gemm", "mma_attention"]
    expected = reference(*build(lambda x: x.astype(HALF).astype(np.float64)))
    assert_matches([compiled.run(feeds)[0].astype(np.float64)], expected, 2e-3)


@pytest.mark.parametrize("dtype", [HALF, SINGLE])
def test_nan_and_infinity_reach_only_their_rows(dtype, target):
    def build(c):
        x = random(40, 72)
        x[3, 5], x[39, 71] = np.nan, np.inf
        return single_node("MatMul", Fed(c(x)), Fed(c(random(72, 24))))

    check(build, dtype, target, "mma_gemm")


def attention(c, queries=37, keys=150, size=32, width=32, is_open=False, hide=lambda mask: None):
    """Two heads, with sharp softmaxes whose peaks lie in any block."""
    mask = random(1, queries, keys, seed=4) * 4
    hide(mask)
    feeds = {
        "q": c(random(2, queries, size, seed=1) / 2),
        "k": c(random(2, keys, size, seed=2) / 2),
        "v": c(random(2, keys, width, seed=3)),
        "mask": c(mask),
    }
    shapes = {"q": (2, "n", size), "k": (2, "m", size), "v": (2, "m", width), "mask": (1, "n", "m")}
    nodes = [node("Transpose", "k", "columns", perm=[0, 2, 1]), node("MatMul", "q columns", "s")]
    nodes += node("Add", "s mask", "l"), node("Softmax", "l", "p"), node("MatMul", "p v", "y")
    return make_model(nodes, feeds, shapes=shapes if is_open else None), feeds


@FLOATS
@pytest.mark.parametrize(("size", "width"), [(32, 32), (20, 42), (128, 80)])
def test_attention(size, width, dtype, target):
    check(attention, dtype, target, "mma_attention", [{"size": size, "width": width}])


def test_one_query_attends(target):
    check(attention, HALF, target, "mma_attention", [{"queries": 1}])


@pytest.mark.parametrize("dtype", [HALF, SINGLE])
def test_one_kernel_attends_to_any_number_of_keys(dtype, target):
    sizes = [{"queries": n, "keys": m, "is_open": True} for n, m in [(70, 200), (1, 1), (5, 64)]]
    check(attention, dtype, target, "mma_attention", sizes)


@pytest.mark.unsampled
def test_masked_blocks_add_nothing_and_a_masked_row_is_nan(target):
    def hide(mask):
        mask[0, :9, :70] = mask[0, 9:20, 60:] = mask[0, 30] = -np.inf

    check(attention, HALF, target, "mma_attention", [{"hide": hide}])


LAYERS = {
    "product": lambda: single_node("MatMul", Fed(random(70, 512)), random(512, 50)),
    "open product": lambda: single_node("MatMul", Fed(random(19, 96), ("n", 96)), random(96, 128)),
    "convolution": lambda: CONVOLUTIONS["groups"](lambda x: x),
    "attention": lambda: attention(lambda x: x),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", LAYERS)
def test_any_point_of_a_space_is_right(name, seed, target):
    fast = at_precision(target, "fast")
    ((problem, algorithm),) = choices_of(LAYERS[name]()[0], fast)[1].values()
    assert algorithm.startswith("mma_")
    sizes = dict.fromkeys(problem.workload.symbols, 19)
    space = Space(problem, tuple(sizes.values()))
    points = (space.draw(choosing.Random(f"{seed} {attempt}")) for attempt in range(100))
    decisions = dict(next(point for point in points if point.algorithm == algorithm).decisions)
    schedule = algorithms_of(fast)[algorithm].scheduled(problem, decisions)
    # TF32 is in the expression, so only a weight of attention can round another way.
    check_schedule(schedule, fast, sizes, 1e-3 if name == "attention" else 1e-4)
