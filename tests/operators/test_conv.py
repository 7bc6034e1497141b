import numpy as np
import pytest

from tests.support.models import Fed, check, make_model, node, random, reference, single_node

SAME = {"pads": [1, 1, 1, 1]}
CASES = {
    "pointwise": ((1, 24, 7, 9), (40, 24, 1, 1), {}),
    "pointwise strided": ((2, 16, 9, 9), (33, 16, 1, 1), {"strides": [2, 2]}),
    "3x3 whole tiles": ((1, 32, 12, 12), (32, 32, 3, 3), SAME),
    "3x3 large": ((1, 64, 30, 27), (64, 64, 3, 3), SAME),
    "3x3 ragged": ((3, 17, 11, 13), (19, 17, 3, 3), SAME),
    "3x3 strided": ((1, 16, 15, 14), (48, 16, 3, 3), {**SAME, "strides": [2, 2]}),
    "stem": ((1, 3, 37, 41), (16, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "patches": ((2, 3, 16, 24), (20, 3, 8, 8), {"strides": [8, 8]}),
    "lopsided": ((1, 5, 9, 10), (7, 5, 2, 5), {"pads": [0, 3, 2, 1], "strides": [3, 1]}),
    "dilated": ((1, 8, 13, 13), (9, 8, 3, 3), {"pads": [2] * 4, "dilations": [2, 3]}),
    "mostly padding": ((1, 8, 1, 2), (8, 8, 3, 3), {"pads": [4] * 4}),
    "one pixel out": ((1, 6, 5, 5), (1, 6, 5, 5), {}),
    "grouped": ((2, 12, 8, 7), (18, 4, 3, 3), {**SAME, "group": 3}),
    "depthwise": ((1, 35, 14, 15), (35, 1, 3, 3), {**SAME, "group": 35}),
    "depthwise doubling": ((1, 8, 9, 9), (16, 1, 5, 5), {"group": 8, "strides": [2, 2]}),
    "same lower": ((1, 4, 8, 9), (5, 4, 4, 2), {"auto_pad": "SAME_LOWER", "strides": [3, 2]}),
    "1-D": ((2, 10, 67), (21, 10, 5), {"pads": [4, 4], "dilations": [2]}),
    "3-D": ((1, 4, 5, 6, 7), (9, 4, 3, 2, 3), {"pads": [1, 0, 1, 1, 1, 0], "strides": [1, 2, 1]}),
}


@pytest.mark.parametrize(("x", "w", "attributes"), CASES.values(), ids=CASES)
def test_conv(target, x, w, attributes):
    check(*single_node("Conv", Fed(random(*x)), random(*w), random(w[0]), **attributes), target)


def test_weights_as_inputs(target):
    operands = Fed(random(1, 9, 8, 8)), Fed(random(11, 9, 3, 3)), Fed(random(11))
    check(*single_node("Conv", *operands, **SAME), target)


def test_float64(target):
    x, w = random(1, 3, 6, 7, dtype=np.float64), random(5, 3, 3, 3, dtype=np.float64)
    check(*single_node("Conv", Fed(x), w, **SAME), target, oracle=reference)


@pytest.mark.parametrize(
    "attributes", [SAME, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}], ids=["pads", "auto_pad"]
)
@pytest.mark.gate
def test_symbolic_batch_and_image(target, attributes):
    x = Fed(random(1, 16, 4, 4), ("n", 16, "h", "w"))
    model, _ = single_node("Conv", x, random(24, 16, 3, 3), **attributes)
    sizes = [(1, 1, 1), (2, 7, 10), (1, 18, 29)]
    check(model, [{"x0": random(n, 16, h, w)} for n, h, w in sizes], target)


@pytest.mark.gate
def test_residual_block(target):
    nodes = [
        node("Conv", "x w1", "c1", **SAME),
        node("BatchNormalization", "c1 scale shift mean variance", "n1"),
        node("Relu", "n1", "r1"),
        node("Conv", "r1 w2 shift", "c2", **SAME),
        node("Add", "c2 x", "sum"),
        node("Relu", "sum", "r2"),
        node("MaxPool", "r2", "pooled", kernel_shape=[3, 3], strides=[2, 2], **SAME),
        node("GlobalAveragePool", "pooled", "features"),
        node("Flatten", "features", "flat"),
        node("Gemm", "flat dense", "y", transB=1),
    ]
    constants = {
        "w1": random(24, 24, 3, 3, seed=1),
        "w2": random(24, 24, 3, 3, seed=2),
        "scale": random(24, seed=1),
        "shift": random(24, seed=2),
        "mean": random(24, seed=3),
        "variance": np.exp(random(24, seed=4)),
        "dense": random(10, 24),
    }
    feeds = {"x": random(2, 24, 13, 11)}
    check(make_model(nodes, feeds, "y c1 r2", constants), feeds, target)
