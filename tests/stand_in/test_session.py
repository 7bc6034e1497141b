"""A session answers as ONNX Runtime's does, and says so where it cannot."""

import logging
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln as tk
import tensorkiln.onnxruntime as ours
from tensorkiln.base.dtypes import DTYPES
from tensorkiln.onnxruntime.capi import onnxruntime_pybind11_state as errors
from tensorkiln.onnxruntime.element_types import code_of, type_name
from tensorkiln.runtime.model import executable_of, package_of
from tests.stand_in.models import ADD, FEEDS, MIXED, STRINGS, parsed, real
from tests.support.models import assert_matches, random


@pytest.fixture(scope="module")
def sessions():
    return ours.InferenceSession(MIXED), real.InferenceSession(MIXED)


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape) for x in group] for group in groups]


def failure_of(action, *arguments):
    with pytest.raises(Exception) as caught:
        action(*arguments)
    return caught.type.__name__


def test_a_model_is_described_in_the_same_words(sessions):
    session, expected = sessions
    assert described(session) == described(expected)
    for name, value in vars(session.get_modelmeta()).items():
        assert value == getattr(expected.get_modelmeta(), name)
    assert session.get_providers() == expected.get_providers()
    assert session.get_provider_options() == expected.get_provider_options()
    assert (session._model_path, session._model_bytes) == (None, MIXED)


def test_element_types_have_onnxs_codes_and_names():
    for name, code in onnx.TensorProto.DataType.items():
        assert type_name(code) == name.lower()
    for name, dtype in DTYPES.items():
        assert code_of(name) == onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)


@pytest.mark.parametrize("names", [None, [], ["z", "y"], ("next", "next")])
def test_outputs_come_in_the_order_asked_for(sessions, names):
    assert_matches(*(x.run(names, FEEDS) for x in sessions))


@pytest.mark.parametrize(
    "change",
    [
        {"x": [[1, -2]]},
        {"x": [np.ones(2), -np.ones(2)]},
        {"x": np.float32([[1, -2], [3, 4]]).T},
        {"keep": [2, 0]},
        {"w": np.float32([5, 6])},
    ],
)
def test_inputs_are_converted_alike(sessions, change):
    assert_matches(*(x.run(None, FEEDS | change) for x in sessions))


def test_a_scalar_may_be_given_as_one_element(sessions):
    for step in ([4], np.array([4])):
        assert sessions[0].run(["next"], FEEDS | {"step": step}) == [-4]


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, {}),
        (None, FEEDS | {"other": np.ones(1)}),
        (None, FEEDS | {"x": np.ones((1, 2))}),
        (None, FEEDS | {"x": np.ones(2, np.float32)}),
        (None, FEEDS | {"x": [[1], [1, 2]]}),
        (["other"], FEEDS),
        ("y", FEEDS),
    ],
)
def test_a_bad_run_raises_the_same_type(sessions, names, feeds):
    found, expected = (failure_of(x.run, names, feeds) for x in sessions)
    assert found == expected


def test_a_bad_model_raises_the_same_type(tmp_path):
    for source in (tmp_path / "absent.onnx", b"not a model", ADD[:-20], 7):
        assert failure_of(ours.InferenceSession, source) == failure_of(
            real.InferenceSession, source
        )


@pytest.mark.gate
def test_sequences_and_optionals_are_taken_and_described():
    model = parsed(
        """(seq(float[a]) x, optional(float[2]) z) => (seq(float[a]) y, bool has) {
            y = Identity(x)
            has = OptionalHasElement(z)
        }"""
    )
    session, expected = ours.InferenceSession(model), real.InferenceSession(model)
    assert described(session) == described(expected)
    for feeds in ({"x": [random(2), random(3)]}, {"x": [random(1)], "z": random(2)}):
        assert_matches(session.run(None, feeds), expected.run(None, feeds))


def test_options_have_the_same_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        options, expected = getattr(ours, kind)(), getattr(real, kind)()
        for name in dir(expected):
            if not name.startswith("_") and not callable(value := getattr(expected, name)):
                assert getattr(options, name) == getattr(value, "value", value), name
        with pytest.raises(AttributeError):
            options.misspelt = 1


def test_the_target_threads_and_fixed_dimensions_reach_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_TARGET", "llvm -precision=fast")
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    options = ours.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 5)
    session = ours.InferenceSession(path, options)
    assert session._model_path == str(path)
    assert tk.Target(package_of(session._engine).manifest.target).is_fast
    assert executable_of(session._engine).threads == 3
    assert [x.shape for x in session.get_inputs() + session.get_outputs()] == [[5, 2]] * 3
    with pytest.raises(errors.InvalidArgument, match=r"expects \[5, 2\]"):
        session.run(None, {"x": random(4, 2), "z": random(4, 2)})


@pytest.mark.parametrize("variable", ["TENSORKILN_TARGET", "TENSORKILN_FALLBACK"])
def test_a_bad_setting_is_an_error(variable, monkeypatch):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(errors.Fail, match="nonsense"):
        ours.InferenceSession(ADD)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("enable_profiling", True),
        ("optimized_model_filepath", "optimised.onnx"),
        ("register_custom_ops_library", ("libops.so",)),
        ("add_initializer", ("w", ours.OrtValue.ortvalue_from_numpy(random(2)))),
    ],
)
def test_an_option_that_cannot_be_met_is_named(name, arguments):
    options = ours.SessionOptions()
    if isinstance(arguments, tuple):
        getattr(options, name)(*arguments)
    else:
        setattr(options, name, arguments)
    with pytest.raises(errors.NotImplemented, match=name):
        ours.InferenceSession(MIXED, options)


def test_an_absent_provider_warns_and_a_malformed_one_fails(sessions):
    session = sessions[0]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session.set_providers([("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    session.set_providers(["CPUExecutionProvider"], [{"arena_extend_strategy": "0"}])
    with pytest.raises(ValueError, match="provider"):
        ours.InferenceSession(ADD, providers=[3])


def test_a_run_can_be_told_to_stop(sessions):
    options = ours.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert sessions[0].run(["next"], FEEDS, options) == [-3]
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        sessions[0].run(None, FEEDS, options)


def test_an_asynchronous_run_calls_back(sessions):
    calls = queue.Queue()
    sessions[0].run_async(["next"], FEEDS, lambda *arguments: calls.put(arguments), "mine")
    assert calls.get(timeout=60) == ([-3], "mine", "")
    sessions[0].run_async(["other"], FEEDS, lambda *arguments: calls.put(arguments), None)
    assert "no output 'other'" in calls.get(timeout=60)[2]


def test_threads_that_share_a_session_get_their_own_results(sessions):
    def call(number):
        x = random(1 + number % 7, 3000, seed=number)
        return np.array_equal(sessions[0].run(["y"], FEEDS | {"x": x})[0], np.maximum(x, 0))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(200)))


def test_a_refusal_names_the_operator_and_does_not_fall_back():
    with pytest.raises(errors.NotImplemented, match=r"(?s)LabelEncoder.*TENSORKILN_FALLBACK"):
        ours.InferenceSession(STRINGS)


def test_a_fall_back_that_was_asked_for_is_logged(monkeypatch, caplog):
    monkeypatch.setenv("TENSORKILN_FALLBACK", "onnxruntime")
    with caplog.at_level(logging.WARNING, "tensorkiln.onnxruntime"):
        assert isinstance(ours.InferenceSession(MIXED)._engine, tk.Model) and not caplog.text
        session = ours.InferenceSession(STRINGS)
    assert "LabelEncoder" in caplog.text and "Falling back" in caplog.text
    assert described(session) == described(real.InferenceSession(STRINGS))
    assert session.run(None, {"x": [2, 1]})[0].tolist() == ["b", "a"]
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": random(2)})


def test_a_fall_back_gets_the_options(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_FALLBACK", "onnxruntime")
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(np.float32([7, 8])))
    assert ours.InferenceSession(MIXED, options).run(["z"], FEEDS)[0].tolist() == [-7, -8]
    assert onnx.load(tmp_path / "optimised.onnx").graph.node
