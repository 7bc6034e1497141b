import unittest
import warnings

import numpy as np
import pytest
from onnx.backend.base import Backend

import tensorkiln as tk
from tests.support.models import make_model, node, random

X, Y = random(2, 3), random(3)
MODEL = make_model([node("Sub", "x y", "/out:0")], {"x": X, "y": Y}, ["/out:0"])


@pytest.mark.gate
def test_it_works_under_the_standard_runner():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings(action="ignore"):
        runner = BackendTest(tk.backend, test_kwargs={"test_relu": {"rtol": 1e-6}})
    # Only named cases run, and none of these downloads anything.
    cases = (
        "relu|gemm_all_attributes|maxpool_with_argmax_2d_precomputed_pads|clip|single_relu_model"
    )
    runner.include(f"^test_({cases})_(cpu|cuda)$")
    result = runner.test_suite.run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 5


def test_inputs_go_by_position_or_by_name_and_so_do_outputs():
    assert issubclass(tk.backend.Backend, Backend)
    prepared = tk.backend.prepare(MODEL, target="llvm -num-cores=1")
    np.testing.assert_array_equal(prepared.run([X, Y])[0], X - Y)
    np.testing.assert_array_equal(prepared.run({"y": Y, "x": X})["/out:0"], X - Y)


def test_an_input_with_an_initialiser_takes_no_position():
    model = make_model([node("Sub", "w x", "y")], {"w": Y, "x": X}, constants={"w": Y})
    np.testing.assert_array_equal(tk.backend.run_model(model, X)[0], Y - X)


def test_a_node_runs_in_the_opset_that_is_asked_for():
    (clipped,) = tk.backend.run_node(node("Clip", ["x", "", "high"], "y"), [X, np.float32(0)])
    np.testing.assert_array_equal(clipped, np.minimum(X, 0))
    (clipped,) = tk.backend.run_node(node("Clip", "x", "y", min=0.0), [X], opset_version=9)
    np.testing.assert_array_equal(clipped, np.maximum(X, 0))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([X, Y], {"device": "CUDA"}, "device 'CUDA' is not supported"),
        ([X, Y], {"fast": True}, "no option 'fast'"),
        ([X], {}, r"inputs are \['x', 'y'\], but 1 were given"),
    ],
)
def test_what_it_cannot_do_is_an_error(inputs, options, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.backend.run_model(MODEL, inputs, **options)
