"""Compares a model's outputs with those of an independent engine, for `run --check`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array, dtype_of
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.text import format_shape
from tensorkiln.hub import without_links

DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    error: float | None
    """The largest absolute difference over the largest expected magnitude, where that applies."""
    mismatch: str | None
    """What is wrong, or None if the output matches."""


def compare(actual: Array, expected: Array, tolerance: float) -> Comparison:
    if actual.dtype != expected.dtype:
        return Comparison(None, f"the type should be {expected.dtype}")
    if actual.shape != expected.shape:
        return Comparison(None, f"the shape should be {format_shape(expected.shape)}")
    if not dtype_of(actual.dtype).is_float:
        if wrong := np.count_nonzero(actual != expected):
            return Comparison(None, f"{wrong} of {expected.size} values differ")
        return Comparison(0.0, None)

    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return Comparison(None, "NaN or infinity is in different places")
    actual, expected = actual[finite], expected[finite]
    scale = np.abs(expected).max(initial=0) or 1
    with np.errstate(over="ignore"):
        error = float(np.nan_to_num(np.abs(actual - expected).max(initial=0) / scale))
    return Comparison(error, f"the tolerance is {tolerance:g}" if error > tolerance else None)


def reference_outputs(model: Path, feeds: Mapping[str, Array]) -> tuple[str, list[Array]]:
    """Returns the name and outputs of the first engine that is installed and can run the model."""
    refusals = []
    for name, engine in (("ONNX Runtime", _onnx_runtime), ("onnx.reference", _onnx_reference)):
        try:
            with without_links(model) as path:
                return name, [np.asarray(output) for output in engine(path, dict(feeds))]
        except Exception as error:  # Neither engine has a base class for its errors.
            refusals.append(f"\n  {name}: {error}")
    raise TensorkilnError(f"--check found no engine that runs this model.{''.join(refusals)}")


def _onnx_runtime(model: Path, feeds: dict[str, Array]) -> Sequence[Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its optimiser changes results, and its fused integer kernels saturate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, feeds))


def _onnx_reference(model: Path, feeds: dict[str, Array]) -> Sequence[Any]:
    import onnx
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(onnx.load(model, format="protobuf")).run(None, feeds))
