"""Finds the real ONNX Runtime, where it is installed, without giving it its name back."""

import importlib.util
import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType

from tensorkiln.base.forking import ForkSafeLock

NAME = "onnxruntime"
NATIVE_NAME = f"{NAME}.capi.onnxruntime_pybind11_state"

displaced: dict[str, ModuleType] = {}
"""The real modules that were imported before ours took their names."""

_loading = ForkSafeLock()


@cache
def folders() -> list[str]:
    """Returns the real package's search path, which is empty if it is not installed."""
    spec = PathFinder.find_spec(NAME)
    return list(spec.submodule_search_locations or ()) if spec else []


def capi_folders() -> list[str]:
    return [f"{folder}/capi" for folder in folders()]


def native_module() -> ModuleType:
    """Returns the real extension module, or raises `ImportError`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with _loading:
        if NATIVE_NAME in displaced:
            return displaced[NATIVE_NAME]
        if not (spec := PathFinder.find_spec(NATIVE_NAME, capi_folders())) or not spec.loader:
            raise ImportError("ONNX Runtime is not installed", name=NAME)
        if sys.modules.get(NAME) is not sys.modules[__package__]:
            return importlib.import_module(NATIVE_NAME)
        ours = sys.modules[NATIVE_NAME]
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        finally:  # An extension may register itself as it loads.
            sys.modules[NATIVE_NAME] = ours
        return displaced.setdefault(NATIVE_NAME, module)
