"""Links a package's objects into this process."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.base import host
from tensorkiln.base.errors import PackageError
from tensorkiln.base.pages import make_executable, make_read_only, map_pages, unmap_pages
from tensorkiln.runtime import abi
from tensorkiln.runtime.linker import CODE, CONSTANTS, Image, LinkError
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.memory import array_at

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
        self,
        objects: Sequence[bytes],
        shared: Sequence[Path] = (),
        device: int | None = None,
        driver: ctypes.CDLL | None = None,
    ) -> None:
        """Links the objects. No page of them is ever both writable and executable.

        `device` is the address of the function that serves device requests. A package that serves
        them itself calls the device's `driver`.
        """
        # They stay out of the global scope, where they could displace another package's copy.
        libraries = [*map(_opened, shared), *([driver] if driver else [])]

        def find(name: str) -> int | None:
            return device if name == abi.DEVICE else _address_in(libraries, name)

        try:
            image = Image(objects, host.architecture())
            base, size = map_pages(max(image.size, 1))
            self._unmap = weakref.finalize(self, unmap_pages, base, size)
            self._unmap.atexit = False  # A thread may still be inside the code at exit.
            image.write(array_at(base, (size,), np.dtype(np.uint8)), base, find)
            for name in (abi.RUN, abi.POOL_CREATE, abi.POOL_DESTROY):
                if image.offset_of(name) is None:
                    raise LinkError(f"nothing defines the symbol {name!r}")
        except LinkError as error:
            raise PackageError(f"The package's code cannot be linked: {error}.") from None
        except MemoryError:
            raise PackageError("There is no memory for the package's code.") from None
        code, constants = image.segments[CODE], image.segments[CONSTANTS]
        make_executable(base + code.start, len(code))
        make_read_only(base + constants.start, len(constants))

        def function(prototype: Any, name: str) -> Any:
            offset = image.offset_of(name)
            return None if offset is None else prototype(base + offset)

        self.run: Callable[[Any, Any], int] = function(_Run, abi.RUN)
        self.device_run: Callable[[Any, Any], int] | None = function(_Run, abi.DEVICE_RUN)
        self.pool_create: Callable[[int], int] = function(_PoolCreate, abi.POOL_CREATE)
        self.pool_destroy: Callable[[int], None] = function(_PoolAction, abi.POOL_DESTROY)
        self.pool_start: Callable[[int], None] | None = function(_PoolAction, abi.POOL_START)

    def close(self) -> None:
        self._unmap()


def _address_in(libraries: Sequence[ctypes.CDLL], name: str) -> int | None:
    """Looks in the libraries, from the last, and then in this process and the maths library."""
    for library in (*reversed(libraries), *_system_libraries()):
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None


@cache
def _system_libraries() -> tuple[ctypes.CDLL, ...]:
    return ctypes.CDLL(None), ctypes.CDLL("libm.so.6")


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
