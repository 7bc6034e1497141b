import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError, ModelError, UnsupportedError
from tensorkiln.runtime.model import Model
from tests.support.models import (
    assert_matches,
    check,
    compile_for,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
)
from tests.support.subgraphs import branch, declare, loop, subgraph

YES = np.array(True)
X = random(3, 5)
CONSTANTS = {"c": YES, "zero": ints(0), "one": ints(1), "last": np.array(-1)}


def trips(*counts, **feeds):
    return [{"m": np.array(count), "x": X, **feeds} for count in counts]


def appending(*after, outputs):
    """Iteration i appends the first i columns of x."""
    body = [node("Unsqueeze", "i zero", "end"), node("Slice", "x zero end one", "part")]
    body.append(node("SequenceInsert", "s part", "longer"))
    nodes = [node("SequenceEmpty", "", "empty"), loop("m c empty", "all", body, "s:s", "longer:s")]
    return make_model([*nodes, *after], trips(1)[0], outputs, CONSTANTS)


def test_a_loop_appends_for_a_run_time_trip_count(target):
    after = [node("ConcatFromSequence", "all", "y", axis=1), node("SequenceAt", "all last", "z")]
    model = appending(*after, node("SequenceLength", "all", "n"), outputs="y z n")
    assert type(tk.compile(model, target)) is Model
    check(model, trips(4, 2, 40), target)
    with pytest.raises(InputError, match="the sequence is empty"):
        compile_for(model, target)(trips(0)[0])


def test_a_sequence_output_survives_saving(tmp_path):
    model = appending(outputs="all")
    tk.compile(model).save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    assert [(spec.name, spec.kind) for spec in loaded.outputs] == [("all", "sequence")]
    for feeds in trips(4, 0):
        assert_matches(loaded.run(feeds), onnx_runtime(model, feeds))


@pytest.mark.gate
def test_stacking_checks_the_shapes(target):
    model = appending(node("ConcatFromSequence", "all", "y", axis=-1, new_axis=1), outputs="y")
    with pytest.raises(InputError, match="differ along axis 1: 0 and 2"):
        compile_for(model, target)(trips(3)[0])


def test_a_loop_reads_the_sequence_that_it_carries(target):
    body = [node("SequenceAt", "s last", "top"), node("Concat", "top x", "next", axis=0)]
    body.append(node("SequenceInsert", "s next", "longer"))
    nodes = [
        node("SequenceConstruct", "x", "first"),
        loop("m c first", "y", body, "s:s", "longer:s"),
    ]
    check(make_model(nodes, trips(1)[0], "y", CONSTANTS), trips(3, 0), target)


def test_a_loop_appends_only_sometimes(target):
    then = subgraph([node("SequenceInsert", "s x", "longer")], "", "longer:s")
    otherwise = subgraph([node("Identity", "s", "same")], "", "same:s")
    body = [node("Gather", "keep i", "kept"), branch("kept", "next", then, otherwise)]
    nodes = [node("SequenceEmpty", "", "empty"), loop("m c empty", "y", body, "s:s", "next:s")]
    feeds = trips(4, 1, keep=np.array([False, True, True, False]))
    check(make_model(nodes, feeds[0], "y", CONSTANTS), feeds, target)


@pytest.mark.gate
def test_positions_that_are_known_only_at_run_time(target):
    nodes = [node("SplitToSequence", "x sizes", "s", axis=1), node("SequenceAt", "s m", "y")]
    nodes += [node("SequenceErase", "s m", "fewer"), node("SequenceInsert", "s x m", "more")]
    model = make_model(nodes, trips(1)[0], "y fewer more", {"sizes": ints(1, 0, 4)})
    check(model, trips(0, 2, -1, -3), target)
    for feeds in trips(3, -4, 2**62):
        with pytest.raises(InputError, match="out of range for a sequence of length 3"):
            compile_for(model, target)(feeds)


@pytest.mark.parametrize(("split", "keepdims"), [("", 0), ("", 1), ("m", 1), ("unit", 0)])
def test_splitting_and_mapping_an_open_dimension(split, keepdims, target):
    body = subgraph([node("Mul", "part scale", "scaled")], "part scale", "scaled")
    nodes = [
        node("SplitToSequence", f"x {split}", "s", axis=1, keepdims=keepdims),
        node("SequenceMap", "s k", "y", body=body),
        node("ConcatFromSequence", "y", "z", axis=-1),
    ]
    feeds = [*trips(2, 5), *trips(3, x=random(3, 1))]
    model = make_model(
        nodes, feeds[0], "y z", {"k": np.float32(3), "unit": np.array(1)}, {"x": (3, "n")}
    )
    check(model, feeds, target)


def with_inputs(nodes, inputs, outputs):
    model = make_model(nodes, {}, outputs, CONSTANTS)
    model.graph.input.extend(map(declare, inputs.split()))
    return model


def test_a_sequence_input(target):
    model = with_inputs(
        [node("SequenceErase", "s", "y"), node("SequenceAt", "s last", "z")], "s:s", "y z"
    )
    check(model, [{"s": [X, random(2), random()]}, {"s": [X]}], target)
    with pytest.raises(InputError, match="list of arrays"):
        tk.compile(model).run({"s": X})
    with pytest.raises(InputError, match="has type int64"):
        tk.compile(model).run({"s": [ints(1)]})


def test_an_optional_input_and_output(target):
    then = subgraph([node("OptionalGetElement", "o", "v"), node("Neg", "v", "a")], "", "a")
    otherwise = subgraph([node("Identity", "x", "b")], "", "b")
    nodes = [node("OptionalHasElement", "o", "has"), branch("has", "y", then, otherwise)]
    run = compile_for(with_inputs([*nodes, node("Identity", "o", "z")], "o:o x", "y z"), target)
    assert_matches(run({"o": None, "x": X}), [X, None])
    assert_matches(run({"o": X[0], "x": X}), [-X[0], X[0]])


def test_mixed_ranks_are_refused_where_the_length_is_open():
    model = appending(node("SequenceInsert", "all one_row", "y"), outputs="y")
    model.graph.node.append(node("Constant", "", "one_row", value_floats=[1.0]))
    with pytest.raises(UnsupportedError, match="output 'y': tensors of different ranks"):
        tk.compile(model)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("Neg", "s", "y"), "cannot be a sequence of float32"),
        (node("SequenceLength", "x", "y"), "cannot be a float32 tensor"),
        (node("SequenceInsert", "s one", "y"), "int64 tensor cannot go into"),
        (node("SequenceAt", "s one", "y"), "position 1 is out of range"),
    ],
)
def test_misuse_is_refused(bad, message):
    with pytest.raises(ModelError, match=message):
        tk.compile(make_model([node("SequenceConstruct", "x", "s"), bad], {"x": X}, "y", CONSTANTS))
