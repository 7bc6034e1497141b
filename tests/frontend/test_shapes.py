"""Symbolic shapes: they stay plain, and they stay right."""

import itertools
import pickle

import numpy as np
import pytest
from onnx import TensorProto

from tensorkiln.base.errors import InputError
from tensorkiln.frontend import NeedsSpecialisingError
from tensorkiln.graph import folding
from tensorkiln.graph.verifier import verify
from tests.support.interpreter import interpret
from tests.support.models import Fed, import_model, ints, make_model, node, random, single_node

END = np.iinfo(np.int64).max
CONSTANTS = {"zero": ints(0), "one": ints(1), "two": ints(2), "open": ints(-1), "end": ints(END)}


def imported(nodes, shape=("b", "s", 6), constants=None, **inputs):
    inputs = {"x": random(1), **inputs}
    graph = import_model(
        make_model(nodes, inputs, "y", CONSTANTS | (constants or {}), {"x": shape})
    )
    verify(graph)
    return graph


def operators(graph):
    return [node.op.name for node in graph.nodes]


def test_a_shape_subgraph_leaves_no_nodes():
    nodes = [
        node("Shape", "x", "leading", end=2),
        node("Concat", "leading two open", "shape", axis=0),
        node("Reshape", "x shape", "y"),
    ]
    graph = imported(nodes)
    assert str(graph.outputs[0].type) == "float32[b, s, 2, 3]"
    assert [name for name in operators(graph) if name != "require"] == ["reshape"]


@pytest.mark.parametrize(
    ("start", "end", "extent"),
    [(0, END, "s"), (0, 2**31 - 1, "s"), (1, END, "max(0, s - 1)"), (0, 512, "min(512, s)")],
)
def test_usual_slices_have_plain_shapes(start, end, extent):
    model, _ = single_node("Slice", Fed(random(1), ("s",)), ints(start), ints(end))
    assert str(import_model(model).outputs[0].shape[0]) == extent


@pytest.mark.parametrize("step", [1, 2, -1, -3, END, -END - 1])
def test_symbolic_slices_clamp_as_the_standard_says(step):
    bounds = [-END - 1, -4, -1, 0, 1, 4, END]
    for start, end in itertools.product(bounds, bounds):
        operands = Fed(ints(0), ("s",)), ints(start), ints(end), ints(0), ints(step)
        graph = import_model(single_node("Slice", *operands)[0])
        for length in (0, 1, 3, 6):
            # Unlike Python, the standard clamps a backward start up to the first element.
            expected = list(range(length))[max(start, -length) : end : step]
            assert interpret(graph, [np.arange(length)])[0].tolist() == expected


def test_a_sliced_table_broadcasts_without_a_new_symbol():
    nodes = [
        node("Shape", "x", "length", start=1, end=2),
        node("Slice", "table zero length", "positions"),
        node("Add", "x positions", "y"),
    ]
    table = random(4, 6)
    graph = imported(nodes, constants={"table": table})
    assert graph.outputs[0].shape == graph.inputs[0].shape
    for length in (0, 1, 4):
        x = random(2, length, 6)
        np.testing.assert_array_equal(interpret(graph, [x])[0], x + table[:length])
    with pytest.raises(InputError, match="cannot be broadcast"):
        interpret(graph, [random(2, 5, 6)])


def test_known_sizes_stay_known_beside_one_from_data():
    nodes = [node("Concat", "two n one", "shape", axis=0), node("ConstantOfShape", "shape", "y")]
    first, middle, last = imported(nodes, n=ints(3)).outputs[0].shape
    assert (first, isinstance(middle, int), last) == (2, False, 1)


def test_sizes_do_not_grow_along_a_chain():
    nodes = [node("Shape", "x", "v0")]
    nodes += [node("Mul", f"v{j} v{j}", f"v{j + 1}") for j in range(100)]
    graph = imported([*nodes, node("Identity", "v100", "y")], ("s",))
    assert interpret(graph, [random(1)])[0].tolist() == [1]


def test_slices_do_not_grow_along_a_chain():
    nodes = [node("Identity", "x", "v0"), node("Identity", "v300", "y")]
    nodes += [node("Slice", f"v{j} one open", f"v{j + 1}") for j in range(300)]
    x = random(603)
    np.testing.assert_array_equal(interpret(imported(nodes, ("s",)), [x])[0], x[300:303])


def test_folding_stops_growing_a_constant(monkeypatch):
    monkeypatch.setattr(folding, "_MOST_GROWN_ELEMENTS", 1 << 13)
    nodes = [node("Concat", f"v{j} v{j}", f"v{j + 1}", axis=0) for j in range(20)]
    graph = imported([*nodes, node("Identity", "v20", "y")], constants={"v0": random(1)})
    assert operators(graph) == ["concat"] * 7


def test_empty_tensors_reshape():
    graph = import_model(single_node("Reshape", Fed(random(2, 0, 3)), ints(3, 0, 1))[0])
    assert interpret(graph, [random(2, 0, 3)])[0].shape == (3, 0, 1)


def test_axes_from_data_name_their_inputs():
    nodes = [
        node("ConstantOfShape", "n", "filled"),
        node("Shape", "filled", "size"),
        node("Cast", "a", "wide", to=TensorProto.INT64),
        node("Add", "size wide", "axes"),
        node("ReduceSum", "x axes", "y", name="sum"),
    ]
    with pytest.raises(NeedsSpecialisingError, match=r"^ReduceSum 'sum': axes must") as caught:
        imported(nodes, n=ints(1), a=np.int32([0]), unrelated=ints(0))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.values, error.shapes, str(error)) == (("n", "a"), (), str(caught.value))


def test_a_rank_from_an_open_dimension_names_its_input():
    with pytest.raises(NeedsSpecialisingError) as caught:
        imported([node("Squeeze", "x", "y")])
    assert (caught.value.values, caught.value.shapes) == ((), ("x",))
