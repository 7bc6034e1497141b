"""Subnormal weights become zero only where ordinary ones stand beside them."""

import numpy as np
import pytest

from tensorkiln import Target
from tensorkiln.from_onnx import prepare_model
from tests.support.models import check, make_model, node, random

TINY = np.float32(1e-40)
LEAST_NORMAL = np.finfo(np.float32).smallest_normal
CHANNELS = np.float32([[1, -TINY, LEAST_NORMAL, 0], [TINY, TINY, 1e-30, 0]])
"""An ordinary output channel, and one that is tiny throughout."""
BIAS = np.float32([2, TINY])


def layer(kind):
    if kind == "Conv":
        nodes, x, w = [node("Conv", "x w b", "y")], random(1, 4, 3, 3), CHANNELS[..., None, None]
    else:
        nodes, x, w = (
            [node("MatMul", "x w", "p"), node("Add", "p b", "y")],
            random(3, 4),
            CHANNELS.T,
        )
    return make_model(nodes, {"x": x}, constants={"w": w, "b": BIAS}), {"x": x}


def constants_of(kind, target):
    nodes = prepare_model(layer(kind)[0], Target(target)).graph.nodes
    weights, bias = (
        np.squeeze(x.data) for each in nodes for x in each.inputs if x.data is not None
    )
    return (weights if kind == "Conv" else weights.T).tolist(), bias.tolist()


@pytest.mark.parametrize("kind", ["Conv", "MatMul"])
def test_only_those_beside_ordinary_numbers_are_zeroed(kind):
    assert constants_of(kind, "llvm") == ([[1, 0, LEAST_NORMAL, 0], CHANNELS[1].tolist()], [2, 0])
    assert constants_of(kind, "llvm -precision=full") == (CHANNELS.tolist(), BIAS.tolist())


def test_the_result_is_the_same(target):
    check(*layer("Conv"), target)
