"""The slice of the last row moves up exactly as far as nothing needs the other rows."""

import pytest

from tensorkiln import Target
from tensorkiln.from_onnx import compile_model
from tensorkiln.passes.last_logits import last_logits
from tensorkiln.runtime.model import Model
from tests.support.models import (
    assert_matches,
    import_model,
    ints,
    make_model,
    node,
    random,
    reference,
)

X = {"x": random(1, 5, 8)}
W = {"w": random(8, 8), "gain": random(8), "flat": ints(-1, 8), "back": ints(1, -1, 8)}
BLOCK = [
    node("Exp", "x", "a"),
    node("Reshape", "a flat", "rows"),
    node("MatMul", "rows w", "product"),
    node("Reshape", "product back", "b"),
    node("Add", "a b", "sum"),
    node("LayerNormalization", "sum gain", "hidden"),
    node("MatMul", "hidden w", "y"),
]


def model_of(nodes, outputs):
    return make_model(nodes, X, outputs, W, {"x": (1, "n", 8)})


@pytest.mark.parametrize(
    ("nodes", "outputs", "whole"),
    [
        (BLOCK, "y", ""),
        (BLOCK, "y a", "exp"),
        (BLOCK, "y b", "exp reshape matmul reshape"),
        ([node("Exp", "x", "a"), node("Softmax", "a", "y", axis=2)], "y", ""),
        ([node("Exp", "x", "a"), node("Softmax", "a", "y", axis=1)], "y", "exp softmax"),
        (
            [
                node("Exp", "x", "a"),
                node("Transpose", "a", "t", perm=[0, 2, 1]),
                node("MatMul", "a t", "scores"),
                node("MatMul", "scores a", "y"),
            ],
            "y",
            "exp transpose",
        ),
    ],
)
def test_which_nodes_still_compute_every_row(nodes, outputs, whole):
    graph = last_logits(import_model(model_of(nodes, outputs)), "y")
    assert graph.outputs[0].shape == (1, 1, 8)
    results = (x for each in graph.nodes for x in each.outputs if x.rank > 1)
    assert " ".join(x.node.op.name for x in results if x.shape[-2] != 1) == whole


@pytest.mark.gate
def test_the_results_are_the_same():
    model = model_of(BLOCK, "y a")
    y, a = reference(model, X)
    package = compile_model(model, Target(), last_logits_of="y").package
    assert_matches(Model(package).run(X), [y[:, -1:], a])
