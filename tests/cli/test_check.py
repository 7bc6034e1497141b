import sys

import numpy as np
import onnx
import pytest

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.cli.check import Comparison, compare, reference_outputs
from tests.cli.models import INPUT, WEIGHT, dense_model

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("actual", "expected", "error", "mismatch"),
    [
        ([0.5, 100.0], [0.0, 100.0], 0.005, None),
        ([2.0, 100.0], [0.0, 100.0], 0.02, "the tolerance is 0.01"),
        ([-2.0, -100.0], [0.0, -100.0], 0.02, "the tolerance is 0.01"),
        ([NAN, INF, 3.0], [NAN, INF, 2.0], 0.5, "the tolerance is 0.01"),
        ([0.001], [0.0], 0.001, None),
        (1.0, 1.0, 0, None),
        ([], [], 0, None),
        ([NAN], [1.0], None, "NaN or infinity is in different places"),
        ([INF], [-INF], None, "NaN or infinity is in different places"),
        ([2**60 + 1, 0], [2**60, 0], None, "1 of 2 values differ"),
        ([True], [True], 0, None),
        ([1.0], [[1.0]], None, "the shape should be [1, 1]"),
        ([1], [1.0], None, "the type should be float64"),
    ],
)
def test_the_error_measure(actual, expected, error, mismatch):
    assert compare(np.array(actual), np.array(expected), 0.01) == Comparison(error, mismatch)


@pytest.mark.parametrize("engine", ["ONNX Runtime", "onnx.reference"])
def test_the_reference_is_onnx_runtime_where_it_is_installed(tmp_path, monkeypatch, engine):
    if engine == "onnx.reference":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    onnx.save(dense_model(), tmp_path / "model.onnx")
    used, (output,) = reference_outputs(tmp_path / "model.onnx", {INPUT: np.eye(4, dtype="f4")})
    assert used == engine
    np.testing.assert_array_equal(output, np.maximum(WEIGHT, 0))


def test_a_model_that_no_engine_runs_is_not_a_mismatch(tmp_path):
    onnx.save(dense_model(), tmp_path / "model.onnx")
    with pytest.raises(TensorkilnError, match=r"(?s)ONNX Runtime: .*onnx\.reference: "):
        reference_outputs(tmp_path / "model.onnx", {})
