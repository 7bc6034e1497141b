"""Tensors whose rank depends on data: one compile serves every rank."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError, UnsupportedError
from tensorkiln.export.c_library import export_package
from tensorkiln.runtime.model import package_of
from tensorkiln.specialising import MAX_SPECIALISED_ELEMENTS, SpecialisingModel
from tests.support.models import (
    assert_matches,
    check,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
)
from tests.support.subgraphs import branch, loop, subgraph

LENGTH = 2 * MAX_SPECIALISED_ELEMENTS
CONSTANTS = {"zero": ints(0), "one": ints(1), "open": ints(-1), "table": random(LENGTH, 3)}


def with_nonzeros(count):
    x = np.zeros(LENGTH, np.float32)
    x[np.random.default_rng(count).choice(LENGTH, count, replace=False)] = count
    return {"x": x}


FEEDS = [with_nonzeros(count) for count in (0, 1, 2, 1500)]
FOUND = [node("NonZero", "x", "row"), node("Transpose", "row", "found")]
AS_TORCH_SQUEEZES = [
    node("Shape", "found", "shape"),
    node("Gather", "shape zero", "count"),
    node("Equal", "count one", "is_one"),
    branch(
        "is_one",
        "s",
        subgraph([node("Squeeze", "found zero", "squeezed")], "", "squeezed:i"),
        subgraph([node("Identity", "found", "same")], "", "same:i"),
    ),
]
SQUEEZES = {"an If": AS_TORCH_SQUEEZES, "no axes": [node("Squeeze", "found", "s")]}


def model_of(nodes, outputs):
    return make_model([*FOUND, *nodes], FEEDS[0], outputs, CONSTANTS)


@pytest.mark.parametrize("squeeze", SQUEEZES.values(), ids=SQUEEZES)
def test_readers_follow_the_rank(squeeze, target):
    readers = [
        node("Gather", "table s", "rows"),
        node("Mul", "rows rows", "squares"),
        node("ReduceSum", "squares", "total", keepdims=0),
        node("Shape", "s", "dimensions"),
        node("ConstantOfShape", "dimensions", "zeros"),
        node("Reshape", "s open", "flat"),
    ]
    model = model_of([*squeeze, *readers], "s squares total dimensions zeros flat")
    compiled = tk.compile(model, target)
    assert type(compiled) is not SpecialisingModel
    assert [len(spec.shape) for spec in compiled.outputs[2::3]] == [0, 1]
    assert compiled.outputs[0].shape == ("...",)
    check(model, FEEDS, target)


def test_a_package_keeps_the_open_rank(tmp_path):
    model = model_of(AS_TORCH_SQUEEZES, "s")
    compiled = tk.compile(model)
    compiled.save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    for feeds in FEEDS:
        assert_matches(loaded.run(feeds), onnx_runtime(model, feeds))
    with pytest.raises(UnsupportedError, match="that of 's' depends on data"):
        export_package(package_of(compiled), tmp_path, "model")


def test_three_ranks_meet_in_one_node(target):
    nodes = [
        node("Sub", "found row", "square"),
        node("Slice", "square one open one", "narrower"),
        node("Squeeze", "narrower", "a"),
        node("Squeeze", "found", "b"),
        node("Unsqueeze", "b open", "column"),
        node("Add", "a column", "y"),
    ]
    check(model_of(nodes, "a y"), [with_nonzeros(count) for count in (1, 2, 3, 5)], target)


def test_a_reader_fails_only_at_the_rank_that_does_not_fit():
    compiled = tk.compile(model_of([*AS_TORCH_SQUEEZES, node("Squeeze", "s one", "y")], "y"))
    np.testing.assert_array_equal(compiled.run(FEEDS[2])[0], np.flatnonzero(FEEDS[2]["x"]))
    with pytest.raises(InputError, match="Squeeze for 'y': axis 1 is out of range for rank 1"):
        compiled.run(FEEDS[1])


def test_a_loop_reads_an_open_rank(target):
    body = [node("ReduceSum", "s", "sum", keepdims=0), node("Add", "a sum", "b")]
    nodes = [*AS_TORCH_SQUEEZES, node("Size", "found", "n")]
    nodes.append(loop(["n", "", "n"], "y", body, "a:i", "b:i"))
    check(model_of(nodes, "y"), FEEDS[:3], target)


def test_a_scan_output_of_open_rank_specialises(target):
    nodes = [*FOUND, node("Squeeze", "found", "s")]
    nodes.append(loop(["two", ""], "y", [node("Neg", "s", "each")], "", "each:i"))
    feeds = [{"x": np.float32(x)} for x in ([0, 1, 0], [1, 0, 1])]
    check(make_model(nodes, feeds[0], "y", {"two": np.int64(2)}), feeds, target)


def test_float16_values_of_open_rank(target):
    nodes = [*FOUND, node("Gather", "table found", "rows"), node("Abs", "rows", "sizes")]
    nodes += [node("Squeeze", "sizes", "s"), node("Neg", "s", "y")]
    model = make_model(nodes, FEEDS[0], "y", {"table": random(LENGTH, 3, dtype=np.float16)})
    check(model, FEEDS[1:3], target, tolerance=0)
