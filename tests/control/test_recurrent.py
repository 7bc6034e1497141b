import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import ModelError
from tensorkiln.runtime.model import executable_of
from tests.support.models import check, make_model, node, onnx_runtime, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, HIDDEN = 5, 6


def recurrent(op, extras="", **attributes):
    """A model of open length and batch, and a function from those to feeds."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, layout = GATES[op] * HIDDEN, attributes.get("layout", 0)
    weights = {
        "w": random(ways, rows, WIDTH) / 2,
        "r": random(ways, rows, HIDDEN) / 2,
        "b": random(ways, 2 * rows),
        "p": random(ways, 3 * HIDDEN),
    }
    order = ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if op == "LSTM" else 6]
    names = [name if name in ("x", "w", "r", *extras.split()) else "" for name in order]

    def feeds(steps, batch):
        state = (batch, ways, HIDDEN) if layout else (ways, batch, HIDDEN)
        arrays = {
            "x": random(*((batch, steps) if layout else (steps, batch)), WIDTH),
            "lengths": (steps - np.arange(batch, dtype=np.int32) * 2) % np.int32(steps + 1),
            "h": random(*state),
            "c": random(*state, seed=1),
        }
        return {name: x for name, x in arrays.items() if name in names}

    state = ("n", ways, HIDDEN) if layout else (ways, "n", HIDDEN)
    x = ("n", "t", WIDTH) if layout else ("t", "n", WIDTH)
    shapes = {"x": x, "lengths": ("n",), "h": state, "c": state}
    outputs = "y y_h y_c" if op == "LSTM" else "y y_h"
    nodes = [node(op, names, outputs, hidden_size=HIDDEN, **attributes)]
    constants = {name: x for name, x in weights.items() if name in names}
    return make_model(nodes, feeds(1, 1), outputs, constants, shapes), feeds


@pytest.mark.parametrize(
    ("op", "extras", "attributes"),
    [
        ("RNN", "", {}),
        ("RNN", "b lengths h", {"direction": "reverse", "clip": 0.7}),
        ("GRU", "b h", {"clip": 0.7}),
        ("GRU", "b lengths h", {"direction": "bidirectional", "linear_before_reset": 1}),
        ("LSTM", "b lengths h c p", {"direction": "bidirectional", "clip": 0.7}),
        ("LSTM", "b c", {"input_forget": 1}),
        (
            "LSTM",
            "b",
            {
                "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
                "activation_alpha": [0.3, 1.5],
                "activation_beta": [0.4, 0.5],
            },
        ),
    ],
)
def test_matches_onnx_runtime(op, extras, attributes, target):
    model, feeds = recurrent(op, extras, **attributes)
    check(model, [feeds(4, 3), feeds(1, 1), feeds(9, 17)], target)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["Relu", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "Elu", "Softplus"]
)
def test_activations(name, target):
    parameters = {"activation_alpha": [0.3], "activation_beta": [0.2]}
    model, feeds = recurrent("RNN", "b", activations=[name], **parameters)
    check(model, feeds(3, 2), target)


@pytest.mark.gate
def test_batch_first_layout(target):
    """ONNX Runtime lacks it, so that runs the transposed problem."""
    model, feeds = recurrent("GRU", "b h", direction="bidirectional", layout=1)
    usual, _ = recurrent("GRU", "b h", direction="bidirectional")
    y, h = onnx_runtime(usual, {name: x.swapaxes(0, 1) for name, x in feeds(4, 3).items()})
    check(model, feeds(4, 3), target, expected=[y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)])


def test_no_steps_leave_the_initial_state(target):
    model, feeds = recurrent("RNN", "h")
    check(model, feeds(0, 2), target, expected=[random(0, 1, 2, HIDDEN), feeds(0, 2)["h"]])
    check(model, feeds(3, 0), target, expected=[random(3, 1, 0, HIDDEN), feeds(3, 0)["h"]])


@pytest.mark.parametrize(("op", "kernels"), [("RNN", 1), ("GRU", 3), ("LSTM", 3)])
def test_a_step_copies_nothing(op, kernels):
    model, feeds = recurrent(op, "b")
    compiled = tk.compile(model)
    compiled.run(feeds(2, 2))
    first = executable_of(compiled).launches
    compiled.run(feeds(3, 2))
    assert executable_of(compiled).launches - 2 * first <= kernels


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction must be one of"),
        ({"activations": ["Tanh"]}, "activations must have length 2"),
        ({"activations": ["Tanh", "Swish"]}, "no activation 'Swish'"),
        ({"clip": -1.0}, "clip must be above 0"),
    ],
)
def test_bad_attributes_are_refused(attributes, message):
    with pytest.raises(ModelError, match=message):
        tk.compile(recurrent("GRU", **attributes)[0])
