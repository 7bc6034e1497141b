"""What users of ONNX Runtime expect of a model."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError
from tensorkiln.runtime.model import executable_of, package_of
from tests.support.models import Fed, assert_matches, ints, make_model, node, random, single_node


def identity(dtype, shape):
    return tk.compile(single_node("Identity", Fed(np.zeros((), dtype), shape))[0])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, [[0.1, 2], [float("inf"), 1e-50]]),
        (np.float16, ((1, 2), (3, 4))),
        (np.int32, [[1, -2]]),
        (np.int64, [[2.0, 3.0]]),
        (np.int64, [[(1 << 62) + 1, 0]]),
        (np.uint64, [[(1 << 64) - 1, 1]]),
        (np.bool_, [[True, 0]]),
        (np.int64, [[]]),
        (np.float32, [np.ones(2), np.zeros(2)]),
        (np.float32, 0.1),
        (np.int64, 3.0),
        (np.int64, [True, False]),
        (np.uint64, [True, False]),
    ],
)
def test_python_numbers_take_the_models_type(dtype, value):
    expected = np.array(value, dtype)
    (result,) = identity(dtype, (None,) * expected.ndim).run({"x0": value})
    assert result.dtype == dtype and result.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (np.int64, [1.5], "holds 1.5, which int64 cannot hold"),
        (np.int64, [float("nan")], "holds nan"),
        (np.uint8, [3, 256], "holds 256"),
        (np.uint64, [-1], "holds -1"),
        (np.int64, [1 << 63], f"holds {1 << 63}"),
        (np.bool_, [2], "holds 2"),
        (np.float16, [1e6], "holds 1000000.0"),
        (np.float32, ["1"], "has type str"),
        (np.float32, [1, None], "has type list"),
        (np.float32, np.ones(1), "has type float64"),
    ],
)
def test_no_number_is_changed_to_fit(dtype, value, message):
    with pytest.raises(InputError, match=message):
        identity(dtype, (None,)).run({"x0": value})


def dense():
    return single_node("MatMul", Fed(random(2, 40)), random(40, 33))


def specialising():
    return single_node("Unsqueeze", Fed(random(2, 3)), Fed(ints(1)))


def assuming():
    feeds = {"a": random(2), "b": random(2, seed=1)}
    return make_model([node("Add", "a b", "y")], feeds, shapes=dict.fromkeys(feeds, ("n",))), feeds


KINDS = [dense, specialising, assuming]


@pytest.mark.parametrize("make", KINDS)
def test_compile_takes_threads(make):
    model, feeds = make()
    compiled = tk.compile(model, threads=3)
    compiled.run(feeds)
    assert executable_of(compiled).threads == 3
    with pytest.raises(tk.TensorkilnError, match="threads must be"):
        tk.compile(model, threads=0)


METADATA = {"character": 'a\n"é"\n文\x00\n', "": ""}


@pytest.mark.parametrize("make", KINDS)
def test_metadata_is_kept(make):
    model = make()[0]
    assert tk.compile(model).metadata == {}
    onnx.helper.set_model_props(model, METADATA)
    assert tk.compile(model).metadata == METADATA


def test_metadata_survives_in_a_package_even_if_it_is_not_text(tmp_path):
    model = dense()[0]
    onnx.helper.set_model_props(model, METADATA | {"raw": "@@@@"})
    tk.compile(model.SerializeToString().replace(b"@@@@", b"ab\xff\xfe")).save(tmp_path / "m.tkm")
    assert tk.load(tmp_path / "m.tkm").metadata == METADATA | {"raw": r"ab\xff\xfe"}


@pytest.mark.parametrize("make", KINDS)
def test_a_model_can_be_pickled(make, tmp_path):
    model, feeds = make()
    onnx.save(model, tmp_path / "model.onnx")
    compiled = tk.compile(tmp_path / "model.onnx", threads=3)
    copy = pickle.loads(pickle.dumps(compiled))
    assert_matches(copy.run(feeds), compiled.run(feeds), tolerance=0)
    assert executable_of(copy).threads == 3
    assert package_of(copy).weights.ctypes.data % 64 == 0


def test_a_loaded_model_runs_in_another_process(tmp_path):
    model, feeds = dense()
    tk.compile(model).save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_matches(pool.submit(loaded.run, feeds).result(), loaded.run(feeds), tolerance=0)


def test_an_error_about_many_inputs_is_short():
    feeds = {f"past_key_values.{n}.key": random(1, 3, 2, 4) for n in range(60)}
    compiled = tk.compile(make_model([node("Sum", list(feeds), "y")], feeds))
    with pytest.raises(InputError, match=r"'past_key_values\.0\.key'.* and 54 more") as caught:
        compiled.run({})
    assert len(str(caught.value)) < 400
