"""What a model should give, and how far an engine is from that."""

import math

import numpy as np

from benchmarks.engine import onnxruntime_session

NARROW_TOLERANCE = 2e-3
"""For `-precision=fast` and for float16 models."""


def reference(model, feeds):
    """Runs ONNX Runtime without its optimisations."""
    return onnxruntime_session(model, 1, optimised=False).run(None, feeds)


def error(outputs, expected):
    """Gives the worst output's largest difference over its largest expected magnitude.

    It is infinite if an output is missing, has another shape, or has a NaN or infinity of its own.
    """
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return math.inf
    return max(map(_output_error, outputs, expected))


def _output_error(output, expected):
    output, expected = output.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(output[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(output[finite] - expected[finite]).max(initial=0)
    scale = np.abs(expected[finite]).max(initial=0) or 1
    return math.inf if np.isnan(difference) else float(difference / scale)
