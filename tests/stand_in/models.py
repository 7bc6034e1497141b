"""Small models for the stand-in's tests, and the real ONNX Runtime to compare it with."""

import os

import numpy as np
from onnx import parser

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as real

__all__ = ["ADD", "FEEDS", "MIXED", "STRINGS", "parsed", "real"]


def parsed(graph, header=""):
    text = f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]{header}> main {graph}'
    return parser.parse_model(text).SerializeToString()


ADD = parsed("(float[n, 2] x, float[n, 2] z) => (float[n, 2] y) { y = Add(x, z) }")
MIXED = parsed(
    """(float[n, ?] x, int64 step, float[2] w = {1, 2}, bool[-1] keep)
    => (float[rows, ?] y, int64 next, float[?] z, bool[?] drop) {
        y = Relu(x)
        next = Neg(step)
        z = Neg(w)
        drop = Not(keep)
    }""",
    ', producer_name: "maker", domain: "org", model_version: 3, doc_string: "words"'
    ', metadata_props: ["character": "a"]',
)
FEEDS = {"x": np.float32([[1, -2, 3]]), "step": np.array(3), "keep": np.array([True, False])}
STRINGS = parsed(
    """(int64[n] x) => (string[n] y) {
        y = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_strings = ["a", "b"]>(x)
    }"""
)
"""Tensorkiln refuses this, and ONNX Runtime runs it."""
