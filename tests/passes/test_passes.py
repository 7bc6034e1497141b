"""Each rewrite, as the operators before and after it, and as results that stay the same."""

import numpy as np
import pytest

from tensorkiln import Target
from tensorkiln.from_onnx import compile_model
from tensorkiln.passes.fold_scales import fold_scales
from tensorkiln.passes.simplify import simplify
from tests.support.models import (
    Fed,
    check,
    import_model,
    ints,
    make_model,
    node,
    random,
    single_node,
)

X = {"x": random(2, 4, 6, 6)}
W = {"w": random(4, 4, 3, 3), "one": np.float32(1), "four": np.float32(4), "three": np.float32(3)}
NORM = {name: np.abs(random(4, seed=n)) for n, name in enumerate(["scale", "shift", "mean", "var"])}
CONV = node("Conv", "x w shift", "c", pads=[1] * 4)


def operators(graph):
    return " ".join(each.op.name for each in graph.nodes)


@pytest.mark.parametrize(
    ("nodes", "after"),
    [
        ([node("Mul", "one x", "a"), node("Exp", "a", "y")], "exp"),
        ([node("Div", "x four", "y")], "mul"),
        ([node("Div", "x three", "y")], "div"),
        ([node("Exp", "x", "a"), node("Exp", "x", "b"), node("Add", "a b", "y")], "exp add"),
        ([node("Exp", "x", "unused"), node("Abs", "x", "y")], "abs"),
        ([node("Exp", "w", "a"), node("Conv", "x a", "y")], "conv"),
        (
            [
                node("Transpose", "x", "a", perm=[1, 2, 0, 3]),
                node("Transpose", "a", "y", perm=[0, 1, 3, 2]),
            ],
            "transpose",
        ),
        (
            [
                node("Shape", "x", "s"),
                node("Flatten", "x", "f"),
                node("Reshape", "f s", "a"),
                node("Abs", "a", "y"),
            ],
            "abs",
        ),
        ([node("Gather", "x run", "y", axis=2)], "slice"),
        ([node("Pad", "x pads", "a"), node("Conv", "a w", "y")], "conv"),
        ([CONV, node("BatchNormalization", "c scale shift mean var", "y")], "conv add"),
        (
            [
                CONV,
                node("BatchNormalization", "c scale shift mean var", "b"),
                node("Add", "b c", "y"),
            ],
            "conv add mul add add",
        ),
        ([CONV, node("Mul", "c columns", "y")], "conv add mul"),
    ],
)
def test_a_rewrite(nodes, after, target):
    extra = {"run": ints(-3, -2), "pads": ints(0, 0, 1, 2, 0, 0, 0, 1), "columns": random(6)}
    model = make_model(nodes, X, constants={**W, **NORM, **extra})
    assert operators(fold_scales(simplify(import_model(model)))) == after
    check(model, X, target)


def kernels(model, target):
    return [
        " ".join(call.operators) for call in compile_model(model, target).package.manifest.calls
    ]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([CONV, node("Add", "c x", "a"), node("Relu", "a", "y")], ["conv add add max"]),
        ([CONV, node("Sigmoid", "c", "s"), node("Mul", "c s", "y")], ["conv add sigmoid mul"]),
        (
            [CONV, node("Relu", "c", "r"), node("Softmax", "r", "s"), node("Add", "s c", "y")],
            ["conv add", "max softmax add"],
        ),
        ([node("Exp", "x", "e"), node("Conv", "e w", "y")], ["exp", "conv"]),
        ([node("Relu", "x", "r"), node("Conv", "r w", "y")], ["max conv"]),
        (
            [
                node("ReduceMax", "x last", "m"),
                node("Sub", "x m", "d"),
                node("Exp", "d", "e"),
                node("ReduceSum", "e last", "s"),
                node("Div", "e s", "y"),
            ],
            ["softmax"],
        ),
        (
            [
                node("MatMul", "x x", "s"),
                node("Mul", "s three", "t"),
                node("Softmax", "t", "p"),
                node("MatMul", "p x", "y"),
            ],
            ["matmul mul softmax matmul"],
        ),
        ([node("Exp", "x", "e"), node("Flatten", "e", "y")], ["exp reshape"]),
    ],
)
def test_what_is_fused(nodes, expected, target):
    model = make_model(nodes, X, constants={**W, **NORM, "last": ints(-1)})
    assert kernels(model, target) == expected
    check(model, X, target)


def test_equal_kernels_are_compiled_once_and_share_the_arena(target):
    nodes = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(8)]
    weights = {f"w{n}": random(32, 32, seed=n) for n in range(8)}
    model = make_model(nodes, {"x0": random(16, 32)}, "x8", weights)
    manifest = compile_model(model, target).package.manifest
    assert (len(manifest.calls), len({call.kernel for call in manifest.calls})) == (8, 1)
    assert (manifest.arena_bytes, manifest.unplanned_bytes) == (2 * 2048, 7 * 2048)


def test_convolutions_agree_on_channels_last_but_results_are_plain(target):
    nodes = [
        node("Conv", "x w", "a"),
        node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        node("Conv", "b w", "y"),
    ]
    model = make_model(nodes, {"x": random(1, 32, 9, 9)}, constants={"w": random(32, 32, 1, 1)})
    results = [call.results[0] for call in compile_model(model, target).package.manifest.calls]
    assert [result.endswith("{0,2,3,1}") for result in results] == [True, True, True, False]


@pytest.mark.gate
def test_winograd_can_be_switched_off_to_keep_a_nan_in_its_window(target):
    x = random(1, 64, 24, 24)
    x[0, 0, 9, 9] = np.nan
    model, feeds = single_node("Conv", Fed(x), random(64, 64, 3, 3))
    exact = Target({**target.to_json(), "winograd": 0})
    algorithms = [
        compile_model(model, t).package.manifest.calls[0].algorithm for t in (target, exact)
    ]
    assert algorithms == ["winograd4", "direct"]
    check(model, feeds, exact)


@pytest.mark.parametrize(("size", "weight"), [(1e-21, 1e20), (1e24, 1e-25)])
def test_an_extreme_scale_is_not_folded(size, weight, target):
    feeds = {"x": random(3, 4) * np.float32(size)}
    constants = {"w": random(4, 5) * np.float32(weight), "scale": np.full(5, weight, np.float32)}
    nodes = [node("MatMul", "x w", "p"), node("Mul", "p scale", "y")]
    check(make_model(nodes, feeds, constants=constants), feeds, target)


def test_rounding_by_a_large_bias_is_kept(target):
    feeds, rounder = {"x": random(3, 4)}, np.float32(1.5 * 2**23)
    nodes = [node("MatMul", "x w", "p"), node("Add", "p up", "a"), node("Add", "a down", "y")]
    constants = {"w": random(4, 5), "up": rounder, "down": -rounder}
    check(make_model(nodes, feeds, constants=constants), feeds, target)
