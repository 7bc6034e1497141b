"""Gives the stand-in's exceptions and classes, where ONNX Runtime has its extension module."""

import sys
from typing import Any

from tensorkiln.onnxruntime import errors, original


def __getattr__(name: str) -> Any:
    stand_in = sys.modules[errors.__package__]
    if error_type := errors.named(name):
        return error_type
    if name in stand_in.__all__:
        return getattr(stand_in, name)
    if name.startswith("_") or not original.folders():
        raise AttributeError(f"Tensorkiln's stand-in for ONNX Runtime has no {name!r}.")
    # The real tools import native helpers from here, such as their quantisers.
    return getattr(original.native_module(), name)
