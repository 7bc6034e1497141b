"""Mirrors the modules from which callers import ONNX Runtime's exceptions and classes."""

from tensorkiln.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state
