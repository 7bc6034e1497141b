"""ConvTranspose and Col2Im."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import Fed, check, compile_for, ints, random, single_node

full = pytest.mark.full

CASES = [
    ((1, 8, 9), (8, 5, 16), {"strides": [8], "pads": [4, 4]}),
    ((2, 4, 5, 4), (4, 3, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
    ((1, 6, 4, 5), (6, 2, 4, 3), {"strides": [2, 1], "dilations": [1, 2], "group": 2}),
    ((1, 4, 7), (4, 2, 3), {"strides": [2], "dilations": [2], "group": 2, "pads": [3, 0]}),
    ((1, 2, 9), (2, 2, 2), {"strides": [2], "pads": [5, 3], "output_padding": [1]}),
]
MORE_CASES = [
    ((1, 3, 5, 6), (3, 4, 3, 3), {"pads": [1, 0, 3, 2]}),
    ((1, 4, 5, 6), (4, 1, 4, 4), {"strides": [2, 2], "group": 4, "auto_pad": "SAME_UPPER"}),
    ((1, 2, 5, 6), (2, 3, 3, 5), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 5), (2, 3, 4), {"strides": [2], "output_shape": [9]}),
    ((1, 2, 5), (2, 3, 1), {"strides": [3]}),
    ((2, 3, 3, 4, 3), (3, 2, 2, 2, 2), {"strides": [2, 2, 2]}),
    ((1, 2, 3, 4, 3), (2, 2, 3, 2, 1), {"strides": [2, 3, 1], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize("symbolic", [pytest.param(False, marks=full), True])
@pytest.mark.parametrize(
    ("shape", "weight", "attributes"), [*CASES, *(pytest.param(*c, marks=full) for c in MORE_CASES)]
)
def test_conv_transpose(target, shape, weight, attributes, symbolic):
    declared = ("n", shape[1], *"dhw"[: len(shape) - 2]) if symbolic else None
    bias = random(weight[1] * attributes.get("group", 1))
    operands = Fed(random(*shape), declared), random(*weight), bias
    model, feeds = single_node("ConvTranspose", *operands, **attributes)
    larger = {"x0": random(3, shape[1], *(n + 11 for n in shape[2:]))}
    check(model, [feeds, larger] if symbolic else feeds, target)


@pytest.mark.parametrize("size", [3, 4])
def test_an_infinity_reaches_only_its_own_window(target, size):
    x = np.ones((1, 1, 5), np.float32)
    x[0, 0, 2] = np.inf
    weight = Fed(np.ones((1, 1, size), np.float32))
    check(*single_node("ConvTranspose", Fed(x), weight, strides=[2]), target)


def test_pads_that_leave_nothing_are_refused(target):
    model, _ = single_node("ConvTranspose", Fed(random(1, 1, 2)), random(1, 1, 2), pads=[2, 2])
    with pytest.raises(tk.TensorkilnError, match="would have a dimension of -1"):
        tk.compile(model, target=target)


def test_col_to_im_with_sizes_from_data(target):
    operands = Fed(random(2, 12, 12), ("n", "c", "l")), Fed(ints(5, 6)), Fed(ints(2, 3))
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    model, feeds = single_node("Col2Im", *operands, **attributes)
    check(model, feeds, target)
    with pytest.raises(tk.TensorkilnError, match="12 blocks, but the image takes 15"):
        compile_for(model, target)({**feeds, "x1": ints(5, 7)})
