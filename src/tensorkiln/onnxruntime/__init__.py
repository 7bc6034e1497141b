"""Stands in for ONNX Runtime's Python API, so that code written for it runs compiled models.

    import tensorkiln.onnxruntime; tensorkiln.onnxruntime.install()

After that, `import onnxruntime` gives this module.
"""

from typing import Any

from tensorkiln.onnxruntime.binding import IOBinding
from tensorkiln.onnxruntime.description import ModelMetadata, NodeArg
from tensorkiln.onnxruntime.environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tensorkiln.onnxruntime.installing import install, submodule
from tensorkiln.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensorkiln.onnxruntime.session import InferenceSession
from tensorkiln.onnxruntime.values import OrtValue

__version__ = API_VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def __getattr__(name: str) -> Any:
    return submodule(name)
