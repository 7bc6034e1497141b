"""Sums of up to a million float32 terms, against float64. ONNX Runtime drifts, so it is no oracle.

Equal terms are the hard case, as their roundings all go the same way.
"""

import numpy as np
import pytest

from tests.support.models import Fed, check, ints, make_model, node, random, single_node

MILLION = 1_000_003
SUM_ERROR = 1e-6
PRODUCT_ERROR = 3e-6


def filled(*shape):
    return np.full(shape, 0.7, np.float32)


def check_node(target, op_type, operands, exact, tolerance=SUM_ERROR, **attributes):
    model, feeds = single_node(op_type, *operands, **attributes)
    check(model, feeds, target, expected=[np.asarray(exact, np.float32)], tolerance=tolerance)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((MILLION,), (0,)),
        ((MILLION // 4, 5), (0,)),
        ((1001, 3, 997), (0, 2)),
        ((MILLION // 8, 2, 3), (0, 2)),
    ],
)
def test_a_sum_along_any_axes(shape, axes, is_open, target):
    x = filled(*shape)
    fed = Fed(x, tuple("abc"[: x.ndim]) if is_open else None)
    exact = x.astype(np.float64).sum(axes, keepdims=True)
    check_node(target, "ReduceSum", [fed, ints(*axes)], exact)


@pytest.mark.parametrize("size", [(184, 736), ("h", "w")])
def test_the_mean_of_a_convolutions_map(size, target):
    x, w = filled(1, 16, 184, 736), np.eye(16, dtype=np.float32).reshape(16, 16, 1, 1)
    nodes = [node("Conv", "x w", "map"), node("ReduceMean", "map axes", "y")]
    model = make_model(nodes, {"x": x}, "y", {"w": w, "axes": ints(2, 3)}, {"x": (1, 16, *size)})
    check(model, {"x": x}, target, expected=[filled(1, 16, 1, 1)], tolerance=SUM_ERROR)


def test_a_pool_with_a_huge_window(target):
    x = filled(1, 4, 500, 501)
    check_node(target, "AveragePool", [Fed(x)], filled(1, 4, 1, 2), kernel_shape=[500, 500])


def test_a_softmax_over_a_long_row(target):
    x = filled(1, MILLION)
    x[0, 0] = 1
    weights = np.exp(x.astype(np.float64))
    check_node(target, "Softmax", [Fed(x)], weights / weights.sum())


def test_a_normalisation_over_a_long_row(target):
    x = filled(2, MILLION)
    x[:, ::2] = -0.3
    wide = x.astype(np.float64)
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    check_node(target, "LayerNormalization", [Fed(x), np.ones(MILLION, np.float32)], exact)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "right"),
    [
        (1, MILLION, 1, "fed"),
        (1, 8009, 1, "constant"),
        (3, 200_003, 17, "constant"),
        (40, 65_536, 33, "constant"),
        (7, 100_001, 20, "open"),
    ],
)
def test_a_deep_product(rows, depth, columns, right, target):
    a, b = filled(rows, depth), np.ones((depth, columns), np.float32)
    operands = {
        "fed": [Fed(a), Fed(b)],
        "constant": [Fed(a), b],
        "open": [Fed(a, ("m", "k")), Fed(b, ("k", columns))],
    }[right]
    check_node(target, "MatMul", operands, a.astype(np.float64) @ b, PRODUCT_ERROR)


def test_a_convolution_with_a_huge_window(target):
    x, w = filled(1, 3, 200, 202), np.ones((2, 3, 200, 200), np.float32)
    exact = np.full((1, 2, 1, 3), np.float64(x.flat[0]) * w[0].size)
    check_node(target, "Conv", [Fed(x), w], exact, PRODUCT_ERROR)


def test_attention_over_many_keys(target):
    keys = 100_003
    feeds = {"q": np.zeros((1, 2, 4), np.float32), "k": filled(1, 4, keys), "v": filled(1, keys, 4)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    model = make_model(nodes, feeds, shapes={"k": (1, 4, "n"), "v": (1, "n", 4)})
    check(model, feeds, target, expected=[filled(1, 2, 4)], tolerance=PRODUCT_ERROR)


@pytest.mark.parametrize(("reverse", "inner"), [(0, 1), (1, 3)])
def test_a_running_total(reverse, inner, target):
    x, order = filled(MILLION // inner, inner), slice(None, None, -1 if reverse else 1)
    exact = np.cumsum(x, 0, np.float64)[order]
    check_node(target, "CumSum", [Fed(x), np.int64(0)], exact, reverse=reverse)


@pytest.mark.parametrize("op_type", ["ReduceSum", "CumSum"])
def test_infinities_and_nans_pass_through_the_blocks(op_type, target):
    x = random(1000, 5)
    x[3, 0], x[500, 1], x[3, 2], x[900, 2], x[70, 3] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        totals = np.cumsum(x, 0, np.float64)
    is_running = op_type == "CumSum"
    axis, exact = (np.int64(0), totals) if is_running else (ints(0), totals[-1:])
    check_node(target, op_type, [Fed(x), axis], exact)
