"""A stream feeds a model's state back, whatever that state is."""

import threading

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.frontend.state_pairs import state_pairs
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random


def lstm(batch="batch"):
    feeds = {"x": random(2, 1, 3), "h": random(1, 1, 4), "c": random(1, 1, 4)}
    nodes = [
        node("Transpose", "x", "steps", perm=[1, 0, 2]),
        node("LSTM", ["steps", "w", "r", "", "", "h", "c"], "y hn cn", hidden_size=4),
    ]
    shapes = {"x": (batch, 2, 3), "h": (1, batch, 4), "c": (1, batch, 4)}
    return make_model(
        nodes, feeds, "y hn cn", {"w": random(1, 16, 3), "r": random(1, 16, 4)}, shapes
    )


@pytest.fixture(scope="module")
def counter():
    """Adds `table[index]` to its state, and fails for an index outside the table."""
    nodes = [
        node("Gather", "table index", "step"),
        node("Add", "sum_in step", "sum_out"),
        node("Neg", "sum_out", "y"),
    ]
    feeds = {"index": np.array(0), "sum_in": random(2)}
    table = np.array([[1, 2], [10, 20]], np.float32)
    return tk.compile(make_model(nodes, feeds, "sum_out y", {"table": table}), state="auto")


@pytest.mark.parametrize("batch", ["batch", None])
def test_an_lstm_matches_feeding_back_by_hand(batch, tmp_path):
    model = lstm(batch)
    compiled = tk.compile(model, state="auto")
    compiled.save(tmp_path / "lstm.tkm")
    for stream in (compiled.stream(), tk.load(tmp_path / "lstm.tkm").stream()):
        h = c = np.zeros((1, 3, 4), np.float32)
        for step in range(3):
            x = random(3, 2, 3, seed=step)
            y, h, c = onnx_runtime(model, {"x": x, "h": h, "c": c})
            assert_matches(stream.run({"x": x}), [y])
        assert_matches(list(stream.state.values()), [h, c])
    assert len(compiled.run({"x": x, "h": h, "c": c})) == 3


def test_a_stream_starts_from_given_state_and_goes_back_to_it(counter):
    given = np.array([100, 200], np.float32)
    stream, other = counter.stream({"sum_in": given}), counter.stream()
    given[:] = 0
    assert stream.run({"index": 1})[0].tolist() == [-110, -220]
    stream.state["sum_in"][:] = 0
    assert stream.state["sum_in"].tolist() == [110, 220]
    assert other.state["sum_in"].tolist() == [0, 0]
    stream.reset()
    assert stream.state["sum_in"].tolist() == [100, 200]


def test_a_failed_run_leaves_the_state(counter):
    stream = counter.stream()
    stream.run({"index": 0})
    for wrong in ({"index": 7}, {}, {"index": 0, "sum_in": random(2)}, [0]):
        with pytest.raises(tk.TensorkilnError):
            stream.run(wrong)
    assert stream.state["sum_in"].tolist() == [1, 2]


def test_threads_take_turns_on_one_stream(counter):
    stream = counter.stream()
    threads = [
        threading.Thread(target=lambda: [stream.run({"index": 0}) for _ in range(200)])
        for _ in range(3)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert stream.state["sum_in"].tolist() == [600, 1200]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"sum": random(2)}, "no state 'sum'"),
        ({"sum_in": random(3)}, r"has shape \[3\]"),
        ({"sum_in": np.zeros(2)}, "has type float64"),
        ([1], "State is a dict"),
    ],
)
def test_wrong_starting_state_is_refused(counter, state, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        counter.stream(state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("auto", "found no input and output"),
        ("all", 'state is "auto", or a dict'),
        ({"z": "y"}, "names the input 'z'"),
        ({"x": "z"}, "names the output 'z'"),
        ({"x": "y"}, r"'y' \(int64 \[1\]\) cannot feed input 'x'"),
        (None, "has no state"),
    ],
)
def test_wrong_pairs_are_refused(state, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.compile(make_model([node("Shape", "x", "y")], {"x": random(2)}), state=state).stream()


def test_the_usual_names_are_paired():
    pairs = {
        "past_key_values.0.key": "present.0.key",
        "past_key_values.1.decoder.value": "present.1.decoder.value",
        "past_0": "present_0",
        "state": "stateN",
        "h": "hn",
        "c0": "cn",
        "cache_in": "cache_out",
        "in_cache3": "out_cache3",
        "conv": "new_conv",
    }
    inputs = dict.fromkeys(["input", "input_ids", *pairs], random(1))
    graph = make_model([], inputs, ["output", *pairs.values()]).graph
    assert state_pairs(graph, "auto") == pairs


def test_the_command_line_stores_the_pairs(cli):
    onnx.save(lstm(), "lstm.onnx")
    cli("compile", "lstm.onnx", "--state", "h=hn", "--state", "c=cn", "--json").report()
    assert list(tk.load("lstm.tkm").stream().state) == ["h", "c"]
    state = cli("inspect", "lstm.tkm", "--json").report()["state"]
    assert [each["output"] for each in state] == ["hn", "cn"]
    assert "INPUT=OUTPUT" in cli("compile", "lstm.onnx", "--state", "h").refusal()
