"""An input that also has an initialiser may be fed, and is folded when it is not."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError
from tensorkiln.runtime.model import package_of
from tests.support.models import assert_matches, check, ints, make_model, node, onnx_runtime, random

X, W, BIAS = random(2, 3), random(3, 4), random(4)
OTHER_W, OTHER_BIAS = random(3, 4, seed=1), random(4, seed=1)
DENSE = make_model(
    [node("Gemm", "x w bias", "y")], {"x": X, "w": W, "bias": BIAS}, "y", {"w": W, "bias": BIAS}
)
FEEDS = [{"x": X}, {"x": X, "w": OTHER_W}, {"x": X, "bias": OTHER_BIAS}, {"x": X}]


def test_each_may_be_fed_or_not(target):
    check(DENSE, FEEDS, target)


def test_they_are_folded_and_not_listed():
    compiled = tk.compile(DENSE)
    assert [x.name for x in compiled.inputs] == ["x"]
    assert [x.name for x in package_of(compiled).manifest.inputs] == ["x"]


@pytest.mark.parametrize("by_running", [False, True])
def test_a_package_keeps_those_that_were_named_or_fed(by_running, tmp_path):
    shapes = None if by_running else {"w": (3, 4), "bias": (None,)}
    compiled = tk.compile(DENSE, input_shapes=shapes)
    for feeds in FEEDS if by_running else ():
        compiled.run(feeds)
    compiled.save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    assert [x.name for x in loaded.inputs] == ["x"]
    for feeds in FEEDS:
        assert_matches(loaded.run(feeds), onnx_runtime(DENSE, feeds))


def test_one_may_have_an_open_shape_or_decide_a_rank():
    constants = {"tail": random(1, 3), "axes": ints(0)}
    nodes = [node("Concat", "x tail", "joined", axis=0), node("Unsqueeze", "joined axes", "y")]
    model = make_model(nodes, {"x": X, **constants}, "y", constants, {"tail": ("n", 3)})
    compiled = tk.compile(model)
    for extra in ({"tail": random(5, 3)}, {"axes": ints(2)}, {}, {"tail": random(2, 3)}):
        assert_matches(compiled.run({"x": X, **extra}), onnx_runtime(model, {"x": X, **extra}))


def test_a_model_outlasts_its_file_and_its_protobuf(tmp_path):
    path, proto = tmp_path / "model.onnx", type(DENSE).FromString(DENSE.SerializeToString())
    path.write_bytes(DENSE.SerializeToString())
    models = [tk.compile(path), tk.compile(proto)]
    path.unlink()
    proto.Clear()
    for compiled in models:
        assert_matches(compiled.run(FEEDS[1]), onnx_runtime(DENSE, FEEDS[1]))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X, "w": W.astype(np.float64)}, "'w' has type float64"),
        ({"x": X, "w": W.T}, r"'w' has shape \[4, 3\]"),
        ({"x": X, "v": W}, "no input 'v'"),
        ({"w": W}, "No value was given for 'x'"),
    ],
)
def test_wrong_ones_are_refused(feeds, message):
    with pytest.raises(InputError, match=message):
        tk.compile(DENSE).run(feeds)


def test_a_command_feeds_one_from_its_file(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(DENSE.SerializeToString())
    np.savez(tmp_path / "in.npz", **FEEDS[1])
    cli("run", "model.onnx", "-i", "in.npz", "-o", "y.npz", "--check", "--json").report()
    assert_matches([np.load(tmp_path / "y.npz")["y"]], onnx_runtime(DENSE, FEEDS[1]))


def test_the_usual_build_is_not_tried_again_with_inputs_that_it_refused(monkeypatch):
    compiled, tried, run = tk.compile(DENSE), [], tk.Model.run

    def recorded(build, *arguments, **options):
        tried.append(build)
        return run(build, *arguments, **options)

    monkeypatch.setattr(tk.Model, "run", recorded)
    for feeds in (FEEDS[0], FEEDS[1], FEEDS[1], FEEDS[0]):
        compiled.run(feeds)
    usual, general = dict.fromkeys(tried)
    assert tried == [usual, usual, general, general, usual]
