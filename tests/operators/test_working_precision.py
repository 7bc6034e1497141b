"""Values between the operators of a 16-bit model stay in float32, unless it asks for rounding."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tests.support.models import check, ints, make_model, node, random

HALF = np.float16
X, C = np.array([2047, 300], HALF), np.array([0.75, 65504], HALF)
"""Their sum is [2047.75, 65804], which float16 rounds to [2048, inf]."""


def test_a_layer_normalisation_written_out(target):
    x = np.array([[800, *[1] * 15]], HALF)
    nodes = [
        node("ReduceMean", "x axes", "mean"),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares axes", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centred deviation", "y"),
    ]
    constants = {"axes": ints(-1), "two": HALF(2), "epsilon": HALF(1e-5)}
    expected = np.array([[15**0.5, *[-(15**-0.5)] * 15]], HALF)
    model = make_model(nodes, {"x": x}, constants=constants)
    check(model, {"x": x}, target, expected=[expected], tolerance=0)


def test_a_softmax_of_a_wholly_masked_row(target):
    feeds = {"x": np.array([-20, -21], HALF), "mask": np.full(2, -65504, HALF)}
    model = make_model([node("Add", "x mask", "s"), node("Softmax", "s", "y")], feeds)
    check(model, feeds, target, expected=[np.array([0.7310586, 0.2689414], HALF)], tolerance=0)


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [helper.ValueInfoProto(name=nodes[-1].output[0])])


ROUNDED_AWAY = np.array([2047, np.inf], HALF)
AFTER_THE_SUM = {
    "moved": (
        [
            node("Concat", "s c", "joined", axis=0),
            node("Gather", "joined first_two", "u"),
            node("Sub", "u c", "y"),
        ],
        X,
    ),
    "in a function body": (
        [node("Softsign", "s", "y")],
        np.array([2047.75 / 2048.75, 1], HALF),
    ),
    "captured": (
        [
            node("Less", "c x", "both"),
            node("Gather", "both zero", "first"),
            node(
                "If",
                "first",
                "y",
                then_branch=branch(node("Sub", "s c", "a")),
                else_branch=branch(node("Neg", "s", "b")),
            ),
        ],
        X,
    ),
    "compared": ([node("Less", "s limits", "y")], np.array([True, True])),
    "widened": ([node("Cast", "s", "y", to=TensorProto.FLOAT)], np.float32([2047.75, 65804])),
    "an output": ([node("Identity", "s", "y")], np.array([2048, np.inf], HALF)),
    "cast": (
        [node("Cast", "s", "u", to=TensorProto.FLOAT16), node("Sub", "u c", "y")],
        ROUNDED_AWAY,
    ),
    "cast like": ([node("CastLike", "s x", "u"), node("Sub", "u c", "y")], ROUNDED_AWAY),
    "cast there and back": (
        [
            node("Cast", "s", "wide", to=TensorProto.FLOAT),
            node("Cast", "wide", "u", to=TensorProto.FLOAT16),
            node("Sub", "u c", "y"),
        ],
        ROUNDED_AWAY,
    ),
    "its bits": (
        [node("BitCast", "s", "y", to=TensorProto.UINT16)],
        np.array([2048, np.inf], HALF).view(np.uint16),
    ),
}


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("case", AFTER_THE_SUM)
def test_only_a_cast_or_an_output_rounds(case, is_folded, target):
    nodes, expected = AFTER_THE_SUM[case]
    constants = {"c": C, "first_two": ints(0, 1), "zero": np.int64(0)}
    constants["limits"] = np.array([2048, np.inf], HALF)
    feeds = {} if is_folded else {"x": X}
    constants |= {"x": X} if is_folded else {}
    model = make_model([node("Add", "x c", "s"), *nodes], feeds, constants=constants, opset=26)
    check(model, feeds, target, expected=[expected], tolerance=0)


def test_bfloat16_is_treated_alike(target):
    feeds = {"x": np.array([256], ml_dtypes.bfloat16), "c": np.array([1], ml_dtypes.bfloat16)}
    model = make_model([node("Add", "x c", "s"), node("Sub", "s x", "y")], feeds)
    check(model, feeds, target, expected=[feeds["c"]])


def test_a_table_stays_16_bits_wide():
    table, feeds = random(4096, 16, dtype=HALF), {"ids": ints(3, 5)}
    nodes = [node("Gather", "table ids", "rows"), node("Tanh", "rows", "y")]
    package = package_of(tk.compile(make_model(nodes, feeds, constants={"table": table})))
    assert package.weights.nbytes == table.nbytes
