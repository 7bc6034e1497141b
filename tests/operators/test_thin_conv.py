"""Convolutions with a few filters put their vectors along the input's channels."""

import pytest

import tensorkiln as tk
from tests.operators.test_fused_layers import algorithms
from tests.support.models import Fed, check, random, single_node

SAME = {"pads": [1, 1, 1, 1]}
CASES = {
    "ragged channels": ((2, 37, 6, 19), (3, 37, 3, 3), SAME),
    "one filter": ((1, 32, 9, 11), (1, 32, 3, 2), {"strides": [2, 2], "dilations": [1, 2]}),
    "1-D": ((2, 32, 300), (1, 32, 7), {"pads": [3, 3]}),
    "3-D": ((1, 64, 3, 4, 5), (2, 64, 2, 1, 3), {"pads": [1, 0, 1, 0, 0, 1]}),
    "one pixel": ((1, 128, 1, 1), (2, 128, 1, 1), {}),
}


@pytest.mark.gate
@pytest.mark.parametrize(("x", "w", "attributes"), CASES.values(), ids=CASES)
def test_thin_conv(target, x, w, attributes):
    check(*single_node("Conv", Fed(random(*x)), random(*w), random(w[0]), **attributes), target)


@pytest.mark.gate
def test_open_sizes(target):
    x = Fed(random(1, 40, 4, 4), ("n", 40, "h", "w"))
    model, _ = single_node("Conv", x, random(2, 40, 3, 3), **SAME)
    sizes = [(1, 1, 1), (2, 7, 10), (1, 3, 29)]
    check(model, [{"x0": random(n, 40, h, w)} for n, h, w in sizes], target)


@pytest.mark.parametrize(("x", "w", "attributes"), CASES.values(), ids=CASES)
def test_these_are_thin(x, w, attributes):
    model, _ = single_node("Conv", Fed(random(*x)), random(*w), **attributes)
    assert "thin" in algorithms(model, tk.Target("llvm -mcpu=haswell -mtriple=x86_64-linux-gnu"))
