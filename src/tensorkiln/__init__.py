"""Compiles ONNX models to fast native code.

    import tensorkiln as tk

    model = tk.compile("model.onnx")
    outputs = model.run({"x": array})

Names are imported when first used, so that a process pays only for the parts that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

# A fork must wait for the imports below, and the cache must know when they began.
from tensorkiln.base import first_import, forking  # noqa: F401

if TYPE_CHECKING:
    from tensorkiln import backend
    from tensorkiln.api import compile, load, tune, validate
    from tensorkiln.base.errors import TensorkilnError
    from tensorkiln.base.target import Target
    from tensorkiln.generation.generator import Generator
    from tensorkiln.runtime.model import Model
    from tensorkiln.tuning.cluster_address import Cluster

    __version__: str

__all__ = [
    "Cluster",
    "Generator",
    "Model",
    "Target",
    "TensorkilnError",
    "__version__",
    "backend",
    "compile",
    "load",
    "tune",
    "validate",
]

_HOMES = {
    "Cluster": "tensorkiln.tuning.cluster_address",
    "Generator": "tensorkiln.generation.generator",
    "Model": "tensorkiln.runtime.model",
    "Target": "tensorkiln.base.target",
    "TensorkilnError": "tensorkiln.base.errors",
    "compile": "tensorkiln.api",
    "load": "tensorkiln.api",
    "tune": "tensorkiln.api",
    "validate": "tensorkiln.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tensorkiln")
    if name == "backend":
        return importlib.import_module("tensorkiln.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
