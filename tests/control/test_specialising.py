from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import specialising
from tensorkiln.base.errors import InputError, UnsupportedError
from tensorkiln.runtime.model import package_of, variant_for
from tests.support.models import check, ints, make_model, node, random
from tests.support.subgraphs import declare

X = random(2, 3)


def summing(*others):
    nodes = [node("ReduceSum", "x axes", "y", name="sum", keepdims=0), *others]
    return make_model(nodes, {"x": X, "axes": ints(0)}, shapes={"x": ("n", "m")})


def variant(model, **feeds):
    model.run(feeds)
    return package_of(model)


def test_an_axis_from_an_input(target):
    check(summing(), [{"x": X, "axes": ints(axis)} for axis in (0, 1, 0)], target)


def test_extents_never_specialise():
    model = tk.compile(summing())
    first = variant(model, x=X, axes=ints(0))
    assert variant(model, x=X, axes=ints(1)) is not first
    assert variant(model, x=random(7, 9), axes=ints(0)) is first


def test_an_input_without_a_rank_specialises_on_that_alone():
    source = make_model([node("Neg", "x", "y")], {})
    source.graph.input.append(declare("x"))
    model = tk.compile(source)
    assert model.inputs[0].shape == ("...",)
    assert variant(model, x=X) is variant(model, x=random(5, 1))
    np.testing.assert_array_equal(model.run({"x": X[0]})[0], -X[0])


def test_the_least_recently_used_variant_is_dropped(monkeypatch):
    monkeypatch.setattr(specialising, "MAX_SPECIALISATIONS", 2)
    model = tk.compile(summing())
    kept, dropped, *_ = (variant(model, x=X, axes=ints(axis)) for axis in (0, 1, 0, -1))
    assert variant(model, x=X, axes=ints(0)) is kept
    assert variant(model, x=X, axes=ints(1)) is not dropped


def test_threads_share_one_compile():
    model = tk.compile(summing())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(variant_for, [model] * 8, [{"x": X, "axes": ints(0)}] * 8))
    assert len(set(found)) == 1


def test_later_changes_to_the_proto_or_the_feeds_do_not_matter():
    source, axes = summing(), ints(0)
    model = tk.compile(source)
    source.graph.node[0].op_type = "ReduceMax"
    for axes[0] in (0, 1, 0):
        (result,) = model.run({"x": X, "axes": axes})
        np.testing.assert_allclose(result, X.sum(axes[0]), rtol=1e-6)


def test_saving_says_what_to_fix(tmp_path):
    with pytest.raises(UnsupportedError, match=r"'sum': axes .* 'axes' \(make it an initialiser"):
        tk.compile(summing()).save(tmp_path / "model.tkm")
    assert not list(tmp_path.iterdir())


def test_unsupported_operators_are_still_found_by_compile():
    with pytest.raises(UnsupportedError, match="Unheard"):
        tk.compile(summing(node("Unheard", "y", "z")))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X}, "No value was given for 'axes'"),
        ({"x": X, "axes": np.float32([0])}, "has type float32"),
        ({"x": X, "axes": ints(0, 1)}, "has shape"),
        ({"x": X[0], "axes": ints(0)}, "has shape"),
    ],
)
def test_bad_feeds(feeds, message):
    with pytest.raises(InputError, match=message):
        tk.compile(summing()).run(feeds)


def test_a_model_is_not_specialised_on_its_data():
    feeds = {"x": X, "data": np.zeros(2000, np.int64)}
    nodes = [node("ReduceMax", "data", "axes"), node("ReduceSum", "x axes", "y")]
    with pytest.raises(UnsupportedError, match="not specialised on an input of over"):
        tk.compile(make_model(nodes, feeds)).run(feeds)


def test_the_commands(cli, tmp_path):
    onnx.save(summing(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=X, axes=ints(1))
    assert cli("run", "m.onnx", "--inputs", "in.npz", "--check").status == 0
    assert "make it an initialiser" in cli("compile", "m.onnx").refusal()
