"""A name on a dimension is a hint: it buys speed where it is true, and refuses nothing."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError
from tensorkiln.frontend.importer import _Importer
from tensorkiln.runtime.feeds import seeded_feeds
from tensorkiln.runtime.model import package_of
from tests.support.models import (
    assert_matches,
    check,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
)


def model_of(nodes, constants=None, **shapes):
    examples = {name: random(*[1] * len(shape)) for name, shape in shapes.items()}
    return make_model(nodes, examples, "y", constants, shapes)


def feeds_of(**shapes):
    return {name: random(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}


def reloaded(compiled, folder):
    compiled.save(folder / "model.tkm")
    return tk.load(folder / "model.tkm")


RELU, ADD = [node("Relu", "a", "y")], [node("Add", "a b", "y")]
UNRELATED = {
    **{
        f"{name!r} twice": (model_of(RELU, a=(-1, 3, name, name)), feeds_of(a=(1, 3, 2, 4)))
        for name in ("?", "None", "", "size")
    },
    "two inputs": (
        model_of([node("Concat", "a b", "y", axis=0)], a=("n", 3), b=("n", 3)),
        feeds_of(a=(2, 3), b=(5, 3)),
    ),
    "two that meet in pairs": (
        model_of(ADD, a=("n", "n"), b=("n", "n")),
        feeds_of(a=(2, 5), b=(2, 5)),
    ),
    "a product": (
        model_of([node("MatMul", "a b", "y")], a=("n", "k"), b=("k", "n")),
        feeds_of(a=(2, 3), b=(3, 4)),
    ),
    "a placeholder that broadcasts": (
        model_of(ADD, a=("?", 3), b=("?", 3)),
        feeds_of(a=(4, 3), b=(1, 3)),
    ),
    "an image": (
        model_of(
            [
                node("Conv", "a w", "c", pads=[1] * 4, strides=[2, 2]),
                node("Reshape", "c rows", "y"),
            ],
            {"w": random(4, 3, 3, 3), "rows": ints(0, 4, -1)},
            a=("batch", 3, "size", "size"),
        ),
        feeds_of(a=(1, 3, 6, 9)),
    ),
}


@pytest.mark.parametrize("case", UNRELATED)
@pytest.mark.gate
def test_even_a_package_takes_different_sizes_for_axes_that_never_meet(case, tmp_path):
    model, feeds = UNRELATED[case]
    loaded = reloaded(tk.compile(model), tmp_path)
    assert_matches(loaded.run(feeds), onnx_runtime(model, feeds))
    exact = tk.compile(model, input_shapes={name: x.shape for name, x in feeds.items()})
    assert_matches(exact.run(feeds), onnx_runtime(model, feeds))


def test_a_model_describes_itself_in_its_own_words(tmp_path):
    loaded = reloaded(tk.compile(model_of(RELU, a=("?", "n", "?", "n"))), tmp_path)
    assert loaded.inputs[0].shape == loaded.outputs[0].shape == ("?", "n", "?", "n")


@pytest.mark.parametrize(
    "nodes",
    [
        ADD,
        [node("Concat", "a b", "y", axis=1)],
        [node("Shape", "a", "s"), node("Expand", "b s", "y")],
        [node("Shape", "a", "s"), node("Reshape", "b s", "y")],
        [
            *(node("Slice", f"{x} one end", f"{x}1") for x in "ab"),
            node("Mul", "a1 b1", "y"),
        ],
    ],
)
def test_axes_of_one_name_that_meet_share_a_symbol(nodes):
    constants = {"one": ints(1), "end": ints(1 << 62)}
    a, b = import_model(model_of(nodes, constants, a=("n", 3), b=("n", 3))).inputs
    assert a.shape == b.shape


def test_many_inputs_are_tied_at_once(monkeypatch):
    imports, start = [], _Importer.__init__
    monkeypatch.setattr(_Importer, "__init__", lambda *args: imports.append(start(*args)))
    shapes = {f"x{n}": ("batch", "length") for n in range(60)}
    graph = import_model(model_of([node("Sum", list(shapes), "y")], **shapes))
    assert len({x.shape for x in graph.inputs}) == 1 and len(imports) == 3


@pytest.mark.gate
def test_a_name_that_proves_false_still_runs(target):
    cases = [((4, 3), (4, 3)), ((4, 3), (1, 3)), ((1, 3), (2, 1)), ((2, 2), (2, 2))]
    model = model_of(ADD, a=("n", "m"), b=("n", "m"))
    check(model, [feeds_of(a=a, b=b) for a, b in cases], target)


def test_what_has_run_still_runs_once_saved(tmp_path):
    model, odd = model_of(ADD, a=("n", 3), b=("n", 3)), feeds_of(a=(4, 3), b=(1, 3))
    compiled = tk.compile(model)
    with pytest.raises(InputError, match="cannot be broadcast"):
        compiled.run(feeds_of(a=(4, 3), b=(2, 3)))
    with pytest.raises(InputError, match="where n is 4 in input 'a'"):
        reloaded(compiled, tmp_path).run(odd)
    compiled.run(odd)
    assert_matches(reloaded(compiled, tmp_path).run(odd), onnx_runtime(model, odd))


def test_a_given_size_reaches_other_inputs_only_as_a_hint():
    model, feeds = UNRELATED["two inputs"]
    compiled = tk.compile(model, input_shapes={"a": (2, 3)})
    assert compiled.inputs[1].shape == (2, 3)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    assert tk.compile(model, input_shapes={"a": (2, 3), "b": (None, 3)}).inputs[1].shape == ("n", 3)


def test_seeded_inputs_follow_the_names():
    inputs = package_of(tk.compile(UNRELATED["two inputs"][0])).manifest.inputs
    assert [x.shape for x in seeded_feeds(inputs, {"a": (2, 3)}).values()] == [(2, 3)] * 2


def test_a_model_that_specialises_takes_names_as_hints_too():
    feeds = feeds_of(a=(4, 3), b=(1, 3)) | {"axes": ints(0)}
    nodes = [node("Add", "a b", "s"), node("Unsqueeze", "s axes", "y")]
    model = make_model(nodes, feeds, shapes={"a": ("n", 3), "b": ("n", 3)})
    assert_matches(tk.compile(model).run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize("open_size", [None, -1, np.int64(-1)])
def test_a_given_shape_may_leave_a_size_open(open_size):
    model = model_of(RELU, a=("?", 3, "?", "?"))
    compiled = tk.compile(model, input_shapes={"a": (open_size, open_size, 4, 6)})
    assert compiled.inputs[0].shape == ("?", 3, 4, 6)
    for batch in (1, 5):
        feeds = feeds_of(a=(batch, 3, 4, 6))
        assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    with pytest.raises(InputError, match=r"expects \[\?, 3, 4, 6\]"):
        compiled.run(feeds_of(a=(1, 3, 4, 7)))
