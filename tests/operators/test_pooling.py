import numpy as np
import pytest

from tests.support.models import Fed, check, random, single_node

WINDOWS = {
    "overlapping": ((1, 19, 15, 18), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    "rounded up": (
        (2, 8, 8, 6),
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
    ),
    "same": ((1, 3, 7, 9), {"kernel_shape": [2, 4], "strides": [1, 2], "auto_pad": "SAME_LOWER"}),
    "1-D dilated": ((2, 5, 41), {"kernel_shape": [3], "dilations": [4], "pads": [2, 1]}),
    "3-D": ((1, 2, 5, 6, 7), {"kernel_shape": [2, 3, 2], "strides": [2, 1, 3]}),
}


@pytest.mark.parametrize(("shape", "window"), WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_windows(target, op, shape, window):
    check(*single_node(op, Fed(random(*shape) - 2), **window), target)


@pytest.mark.parametrize(
    ("op", "extra"), [("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})]
)
def test_padding_that_counts(target, op, extra):
    shape, window = WINDOWS["rounded up"]
    check(*single_node(op, Fed(random(*shape)), **window, **extra), target)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_of_the_first_maximum(target, storage_order):
    shape, window = WINDOWS["rounded up"]
    x = Fed(np.round(random(*shape)))
    check(*single_node("MaxPool", x, results=2, storage_order=storage_order, **window), target)


def test_integer_padding_never_wins(target):
    x = Fed(random(1, 3, 5, 37, dtype=np.int8) | np.int8(-128))
    check(*single_node("MaxPool", x, kernel_shape=[2, 2], pads=[1] * 4), target)


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global(target, op):
    check(*single_node(op, Fed(random(2, 37, 7, 5))), target)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_symbolic_image(target, op):
    _, window = WINDOWS["rounded up"]
    model, _ = single_node(op, Fed(random(1, 8, 4, 4), ("n", 8, "h", "w")), **window)
    sizes = [(1, 1, 2), (2, 8, 6), (1, 17, 22)]
    check(model, [{"x0": random(n, 8, h, w)} for n, h, w in sizes], target)


@pytest.mark.parametrize(
    ("op", "extra"),
    [
        ("MaxPool", {"results": 2}),
        ("LpPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1, "opset": 11}),
        ("AveragePool", {"count_include_pad": 1, "opset": 19}),
    ],
)
def test_a_window_larger_than_the_input(target, op, extra):
    """Less than a stride larger, it has one place. Up to two strides larger, it has none."""
    window = {"kernel_shape": [3, 4], "strides": [3, 2], **extra}
    model, _ = single_node(op, Fed(random(1, 8, 3, 3), (1, 8, 2, "w")), **window)
    check(model, [{"x0": random(1, 8, 2, width)} for width in (1, 2, 3, 4, 9)], target)


def test_a_window_wider_than_a_fixed_input(target):
    x = Fed(np.float32([1, 2, 6]).reshape(1, 1, 3, 1))
    model, feeds = single_node("AveragePool", x, kernel_shape=[3, 2], strides=[3, 2])
    check(model, feeds, target, expected=[np.float32([[[[3]]]])])


def test_valid_padding_rounds_up_too(target):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}
    check(*single_node("MaxPool", Fed(random(1, 3, 5, 4)), **window), target)
