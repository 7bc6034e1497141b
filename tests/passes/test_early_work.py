"""Slices and averages move to before the products that they make smaller, and change no result."""

import pytest

import tensorkiln as tk
from tensorkiln.pipeline import optimise
from tests.support.models import (
    assert_matches,
    import_model,
    ints,
    make_model,
    node,
    random,
    reference,
)

ROWS = {"x": random(2, 5, 8)}
WEIGHTS = {"w": random(8, 8), "gain": random(8), "one": ints(1), "three": ints(3)}
WEIGHTS |= {"first": ints(0)[0], "last": ints(-1)[0], "ninth": ints(8)[0]}
BLOCK = [
    node("MatMul", "x w", "a"),
    node("Add", "a x", "sum"),
    node("LayerNormalization", "sum gain", "hidden"),
]
FIRST = node("Gather", "hidden first", "y", axis=1)


def results_of(model, operator):
    graph = optimise(import_model(model))
    return [each.outputs[0].shape for each in graph.nodes if each.op.name == operator]


@pytest.mark.parametrize(
    ("readers", "outputs", "length", "rows"),
    [
        ([FIRST], "y", 5, 1),
        ([FIRST], "y", "n", 1),
        ([node("Gather", "hidden last", "y", axis=1)], "y", "n", 1),
        ([node("Slice", "hidden one three one", "y")], "y", 5, 2),
        ([FIRST], "y sum", 5, 5),
        ([FIRST, node("Gather", "hidden last", "z", axis=1)], "y z", 5, 5),
        ([node("Gather", "hidden first", "y", axis=2)], "y", 5, 5),
    ],
)
def test_only_the_rows_that_are_read_are_multiplied(readers, outputs, length, rows):
    model = make_model(BLOCK + readers, ROWS, outputs, WEIGHTS, {"x": (2, length, 8)})
    assert results_of(model, "matmul") == [(2, rows, 8)]
    if rows < 5:
        assert_matches(tk.compile(model).run(ROWS), reference(model, ROWS))


def test_a_row_that_is_not_there_is_an_error():
    nodes = [*BLOCK, node("Gather", "hidden ninth", "y", axis=1)]
    model = tk.compile(make_model(nodes, ROWS, "y", WEIGHTS, {"x": (2, "n", 8)}))
    with pytest.raises(tk.TensorkilnError, match="out of range for an axis of size 5"):
        model.run(ROWS)


@pytest.mark.parametrize(
    ("operands", "pool", "pads", "side"),
    [
        ("x w", "AveragePool", 0, 3),
        ("x w b", "AveragePool", 0, 3),
        ("x w", "AveragePool", 1, 4),
        ("x w b", "AveragePool", 1, 6),
        ("x w", "MaxPool", 0, 6),
        ("x wide", "AveragePool", 0, 4),
    ],
)
def test_an_average_goes_before_a_pointwise_convolution(operands, pool, pads, side):
    feeds = {"x": random(1, 4, 6, 6)}
    nodes = [
        node("Conv", operands, "c"),
        node(pool, "c", "y", kernel_shape=[2, 2], strides=[2, 2], pads=[pads] * 4),
    ]
    constants = {"w": random(5, 4, 1, 1), "wide": random(5, 4, 3, 3), "b": random(5)}
    model = make_model(nodes, feeds, constants=constants)
    assert results_of(model, "conv") == [(1, 5, side, side)]
    if side < 6:
        assert_matches(tk.compile(model).run(feeds), reference(model, feeds))
