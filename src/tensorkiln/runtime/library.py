"""Links a package's objects into this process."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tensorkiln.base import host
from tensorkiln.base.errors import PackageError
from tensorkiln.base.llvm import llvm
from tensorkiln.runtime import abi
from tensorkiln.runtime.elf import global_symbols
from tensorkiln.runtime.manifest import Manifest

_Run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_PoolCreate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
_PoolAction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OPENMP_PAUSE_SOFT = 1


def host_mismatch(manifest: Manifest) -> str | None:
    """Says why this machine cannot execute the package's code, or returns None if it can."""
    if manifest.architecture != host.architecture():
        problem = f"is built for {manifest.architecture}, and this machine is {host.architecture()}"
    elif missing := sorted(set(manifest.cpu_features) - host.cpu_features()):
        problem = f"needs CPU features that this machine lacks: {', '.join(missing)}"
    else:
        return None
    return f"The package {problem}. Compile the model for this machine, with the target 'llvm'."


class Library:
    """Holds the functions of `abi.py`, callable until `close`. Calls release the GIL."""

    def __init__(
        self, objects: Sequence[bytes], shared: Sequence[Path] = (), device: int | None = None
    ) -> None:
        """Links the objects.

        `device` is the address of the function that serves device requests.
        """
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for symbol, address in _imports(objects, shared).items():
            builder.import_symbol(symbol, address)
        if device:
            builder.import_symbol(abi.DEVICE, device)
        can_start = any((abi.POOL_START, True) in global_symbols(image) for image in objects[:1])
        for symbol in (abi.RUN, abi.POOL_CREATE, abi.POOL_DESTROY, *[abi.POOL_START] * can_start):
            builder.export_symbol(symbol)

        # A JIT never forgets a library's name, so a shared one would grow with every model loaded.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            self._symbols = builder.link(self._jit, "model")
        except RuntimeError as error:
            self._jit.close()
            raise PackageError(f"The package's code cannot be linked: {error}") from None
        self.run = _Run(self._symbols[abi.RUN])
        self.pool_create = _PoolCreate(self._symbols[abi.POOL_CREATE])
        self.pool_destroy = _PoolAction(self._symbols[abi.POOL_DESTROY])
        self.pool_start = _PoolAction(self._symbols[abi.POOL_START]) if can_start else None

    def close(self) -> None:
        self._symbols.close()
        self._jit.close()


def _imports(objects: Sequence[bytes], shared: Sequence[Path]) -> dict[str, int]:
    """Returns the address of each symbol that the objects need from shared libraries.

    Libraries stay out of the global scope, where they could displace another package's copy.
    """
    if not shared:
        return {}
    symbols = [symbol for image in objects for symbol in global_symbols(image)]
    needed = {name for name, _ in symbols} - {name for name, is_defined in symbols if is_defined}
    addresses = {}
    for library in map(_opened, shared):
        for name in needed:
            if function := getattr(library, name, None):
                addresses[name] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return addresses


@cache
def _opened(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise PackageError(f"Cannot load {path}: {error}. Install what it needs.") from None
    if path.name == abi.OPENMP and (pause := getattr(library, "omp_pause_resource_all", None)):
        # A child would wait for ever for the threads of its parent's team, unless that is ended.
        os.register_at_fork(before=lambda: pause(_OPENMP_PAUSE_SOFT))
    return library
