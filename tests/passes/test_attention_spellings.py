"""However attention is exported, it becomes one kernel."""

import numpy as np
import pytest
from onnx import helper

from tensorkiln.from_onnx import compile_model
from tests.support.models import check, ints, make_model, node, random

SOFTMAX = [node("Softmax", "logits", "p")]
SCORES = node("MatMul", "q kt", "s")
SPELLINGS = {
    "scaled and masked": [
        SCORES,
        node("Div", "s scale", "t"),
        node("Add", "t mask", "logits"),
        *SOFTMAX,
    ],
    "operands scaled": [
        node("Mul", "q scale", "qs"),
        node("Mul", "kt scale", "ks"),
        node("MatMul", "qs ks", "logits"),
        *SOFTMAX,
    ],
    "causal by Where": [SCORES, node("Where", "causal s lowest", "logits"), *SOFTMAX],
    "masked between reshapes": [
        SCORES,
        node("Reshape", "s split", "t"),
        node("Add", "t batch_mask", "u"),
        node("Reshape", "u joined", "logits"),
        *SOFTMAX,
    ],
    "empty rows zeroed": [
        SCORES,
        node("Softmax", "s", "raw"),
        node("IsNaN", "raw", "empty"),
        node("Where", "empty zero raw", "p"),
    ],
    "softmax written out": [
        SCORES,
        node("ReduceMax", "s last", "peak"),
        node("Sub", "s peak", "shifted"),
        node("Exp", "shifted", "e"),
        node("ReduceSum", "e last", "mass"),
        node("Div", "e mass", "p"),
    ],
    "einsum": [node("Einsum", "q k", "logits", equation="hqd,hkd->hqk"), *SOFTMAX],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_one_kernel(name, target):
    feeds = {x: random(6, 21, 8, seed=seed) for seed, x in enumerate("qkv")}
    feeds |= {"mask": random(21), "batch_mask": random(2, 1, 21, 21)}
    constants = {"scale": np.float32(0.7), "lowest": np.float32(-1e9), "zero": np.float32(0)}
    constants |= {"causal": np.tri(21, dtype=bool), "last": ints(-1)}
    constants |= {"split": ints(2, 3, 21, 21), "joined": ints(6, 21, 21)}
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        *SPELLINGS[name],
        node("MatMul", "p v", "y"),
    ]
    model = make_model(nodes, feeds, constants=constants)
    assert [call.algorithm for call in compile_model(model, target).package.manifest.calls] == [
        "attention"
    ]
    check(model, feeds, target)


@pytest.mark.parametrize(("first", "second"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_products_of_two_types_stay_apart(first, second, target):
    feeds = {
        "q": random(9, 8, dtype=first),
        "kt": random(8, 19, dtype=first),
        "v": random(19, 5, dtype=second),
    }
    cast = node("Cast", "raw", "p", to=helper.np_dtype_to_tensor_dtype(np.dtype(second)))
    nodes = [SCORES, node("Softmax", "s", "raw"), cast, node("MatMul", "p v", "y")]
    check(make_model(nodes, feeds), feeds, target, tolerance=1e-5)


def test_no_keys_give_zeros(target):
    feeds = {"q": random(9, 8), "kt": random(8, 0), "v": random(0, 5)}
    nodes = [SCORES, node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    model = make_model(nodes, feeds, shapes={"kt": (8, "keys"), "v": ("keys", 5)})
    check(model, feeds, target, expected=[np.zeros((9, 5), np.float32)])
