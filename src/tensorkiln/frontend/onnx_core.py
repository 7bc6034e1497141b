"""Provides the `onnx` package's messages and schemas. Import them from here.

`import onnx` also imports `ml_dtypes`, which takes longer than all the compiler's other imports
together, and which only a model with narrow types needs. So the two modules that we use are loaded
without their package. If that is imported later it is handed the same two, so its classes are ours.
"""

from __future__ import annotations

import sys
import threading
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensorkiln.base.forking import hold_across_fork

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "defs",
]


class _LoadedOnce(MetaPathFinder, Loader):
    """Loads one module of `onnx` for whoever asks first, as an extension cannot be loaded twice."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._module: ModuleType | None = None
        self._loading = hold_across_fork(threading.RLock())

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != self._spec.name:
            return None
        return ModuleSpec(fullname, self, origin=self._spec.origin)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with self._loading:
            if self._module is None:
                assert self._spec.loader
                module = module_from_spec(self._spec)
                self._spec.loader.exec_module(module)
                self._module = module
            return self._module

    def exec_module(self, module: ModuleType) -> None:
        """Does nothing, as `create_module` has run it."""


def _without_its_package(name: str) -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    if package and (spec := PathFinder.find_spec(name, package.submodule_search_locations)):
        sys.meta_path.insert(0, loader := _LoadedOnce(spec))
        if "onnx" not in sys.modules:  # Another thread may have begun to import it by now.
            return loader.create_module(spec)
    return import_module(name)


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
    from onnx.onnx_cpp2py_export import defs
else:
    _messages = _without_its_package("onnx.onnx_ml_pb2")
    globals().update({name: getattr(_messages, name) for name in __all__ if name != "defs"})
    defs = _without_its_package("onnx.onnx_cpp2py_export").defs
