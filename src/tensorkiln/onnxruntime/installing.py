"""Makes `import onnxruntime` give the stand-in."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tensorkiln.onnxruntime import capi, original
from tensorkiln.onnxruntime.original import NAME

_CAPI = f"{NAME}.capi"
_CAPI_MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")


def install() -> None:
    """Makes `import onnxruntime` give this package, here and in `multiprocessing`'s children.

    Where the real one is installed, its tools, such as `onnxruntime.quantization`, still import.
    """
    stand_in = sys.modules[__package__]
    if sys.modules.get(NAME) is stand_in:
        return
    if sys.modules.get(NAME):
        warnings.warn(
            "ONNX Runtime was imported before tensorkiln.onnxruntime.install(). The modules that "
            "have imported it go on using it, so call install() first.",
            stacklevel=2,
        )
    mirrors = {f"{_CAPI}.{name}": getattr(capi, name) for name in _CAPI_MODULES}
    for name, module in {NAME: stand_in, _CAPI: capi, **mirrors}.items():
        if earlier := sys.modules.get(name):
            original.displaced[name] = earlier
        sys.modules[name] = module
    sys.meta_path.insert(0, _ToolFinder())
    _install_in_children()


def submodule(name: str) -> ModuleType:
    """Returns one of the real tools, under the name by which its own code imports it."""
    full_name, is_installed = f"{NAME}.{name}", sys.modules.get(NAME) is sys.modules[__package__]
    if is_installed and not name.startswith("_") and _ToolFinder().find_spec(full_name):
        return importlib.import_module(full_name)
    raise AttributeError(f"Tensorkiln's stand-in for ONNX Runtime has no {name!r}.", name=name)


class _ToolFinder:
    """Finds the subpackages of the real ONNX Runtime, which are not on the stand-in's own path."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if parent not in (NAME, _CAPI):
            return None
        folders = original.folders() if parent == NAME else original.capi_folders()
        return PathFinder.find_spec(name, folders)


class _InstallWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def _install_in_children() -> None:
    """Reaches the children that start afresh, which would otherwise import the real one.

    Such a child unpickles this data before it imports anything of the program's.
    """
    from multiprocessing import spawn

    usual_data = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**usual_data(name), __package__: _InstallWhenUnpickled()}

    spawn.get_preparation_data = get_preparation_data
