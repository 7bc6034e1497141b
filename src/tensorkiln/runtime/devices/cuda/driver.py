"""Loads code and holds memory in one context of an NVIDIA GPU.

A package launches and copies for itself. Only one of format 1 has `CudaDriver` do that.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_uint64
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from tensorkiln.base.errors import DeviceError
from tensorkiln.base.forking import ForkSafeLock
from tensorkiln.runtime.devices.cuda.api import Cu, check_version, error_name, started_api
from tensorkiln.runtime.devices.cuda_abi import LEGACY_STREAM
from tensorkiln.runtime.devices.cuda_code import CudaCode
from tensorkiln.runtime.devices.driver import POISON, DeviceKind, Driver, Stopwatch
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram, Package

if TYPE_CHECKING:
    from tensorkiln.runtime.executable import Runnable

capture_lock = ForkSafeLock()
"""Held to capture a graph, and for what would spoil a capture: waiting for a whole context."""


class CudaDriver(Driver):
    def __init__(self, ordinal: int, context: int | None = None) -> None:
        """Takes a context of that GPU. Without one, it starts the primary one when first needed."""
        self.api, self.name, self.ordinal = started_api(), f"GPU {ordinal}", ordinal
        self.process = os.getpid()
        api, name = self.api, ctypes.create_string_buffer(256)
        self._device, self._given_context = self.made(api.cuDeviceGet, ordinal), context
        self.check(api.cuDeviceGetName(name, len(name), self._device))
        self.name = name.value.decode()

        def attribute(key: Cu) -> int:
            return self.made(api.cuDeviceGetAttribute, key, self._device)

        self.max_threads = attribute(Cu.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self.shared_bytes = attribute(Cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._arch = 10 * attribute(Cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self._arch += attribute(Cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)

    @cached_property
    def context(self) -> int:
        return self._given_context or self.made(self.api.cuDevicePrimaryCtxRetain, self._device)

    def check(self, result: int) -> None:
        if result:
            raise self.error(result)

    def error(self, result: int) -> DeviceError:
        return DeviceError(f"{self.name} failed: {error_name(self.api, result)}.")

    def made(self, function: Callable[..., int], *arguments: Any) -> int:
        """Calls a function whose first parameter is where to put a handle or a count."""
        made = c_uint64()
        self.check(function(byref(made), *arguments))
        return made.value

    @contextmanager
    def current(self) -> Iterator[ctypes.CDLL]:
        """Lends this thread our context, and then gives it back the one that it had, if any."""
        self.check(self.api.cuCtxPushCurrent_v2(self.context))
        try:
            yield self.api
        finally:
            self.api.cuCtxPopCurrent_v2(byref(c_uint64()))

    def release_with(self, owner: object, release: Callable[[], object]) -> Any:
        """Has `release` called in our context once `owner` is gone, and returns the finaliser."""

        def finalise() -> None:
            if self.process == os.getpid():
                with suppress(DeviceError), self.current():  # A GPU that has failed frees nothing.
                    release()

        finaliser = weakref.finalize(owner, finalise)
        finaliser.atexit = False  # The driver, or a thread that uses it, may be going down.
        return finaliser

    @contextmanager
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> Iterator[Mapping[str, Any]]:
        functions = {}
        with ExitStack() as modules:
            with self.current() as api:
                for program, data in zip(programs, code, strict=True):
                    module = self._module(CudaCode.from_bytes(data), target)
                    modules.callback(self._unload, module)
                    for entry in program.entries:
                        function = self.made(api.cuModuleGetFunction, module, entry.name.encode())
                        functions[entry.name] = function
                        if size := entry.dynamic_shared_bytes:
                            key = Cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                            self.check(api.cuFuncSetAttribute(function, key, size))
            yield functions

    def _module(self, code: CudaCode, target: Mapping[str, Any]) -> int:
        """Loads the cubin, or has the driver build the PTX if the cubin is for another GPU."""
        module, wanted = c_uint64(), int(target["arch"].removeprefix("sm_"))
        result = self.api.cuModuleLoadData(byref(module), code.cubin)
        if result == Cu.CUDA_ERROR_NO_BINARY_FOR_GPU and code.ptx and self._arch >= wanted:
            result = self.api.cuModuleLoadData(byref(module), code.ptx)
        if result:
            check_version(self.api)
        if result in (Cu.CUDA_ERROR_NO_BINARY_FOR_GPU, Cu.CUDA_ERROR_UNSUPPORTED_PTX_VERSION):
            raise DeviceError(
                f"The package is for sm_{wanted}, and {self.name} is sm_{self._arch}. "
                f"Compile the model with the target 'cuda -arch=sm_{self._arch}'."
            )
        self.check(result)
        return module.value

    def _unload(self, module: int) -> None:
        with self.current() as api:
            api.cuModuleUnload(module)

    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        address = self.allocate_unfilled(size)
        with self.current() as api:
            self.check(api.cuMemsetD8_v2(address, POISON, size))
        return address

    def allocate_unfilled(self, size: int) -> int:
        """Allocates memory without queueing any work, so that every stream may use it at once."""
        address = c_uint64()
        with self.current() as api:
            result = api.cuMemAlloc_v2(byref(address), min(size, (1 << 63) - 1))
        if result == Cu.CUDA_ERROR_OUT_OF_MEMORY:
            raise self.out_of_memory(size)
        self.check(result)
        return address.value

    def free(self, address: int) -> None:
        self.finish_every_stream()
        with self.current() as api:
            self.check(api.cuMemFree_v2(address))

    def upload(self, destination: int, source: int, size: int) -> None:
        with self.current() as api:
            self.check(api.cuMemcpyHtoD_v2(destination, source, size))

    def download(self, destination: int, source: int, size: int) -> None:
        with self.current() as api:
            self.check(api.cuMemcpyDtoH_v2(destination, source, size))

    def copy(self, destination: int, source: int, size: int) -> None:
        with self.current() as api:
            self.check(api.cuMemcpyDtoD_v2(destination, source, size))

    def launch(
        self,
        grids: Sequence[tuple[Any, DeviceEntry, int]],
        pointers: Sequence[int],
        words: Sequence[int],
        timed: bool,
    ) -> Stopwatch | None:
        count = len(pointers) + len(words)
        values = (ctypes.c_int64 * count)(*pointers, *words)
        first = ctypes.addressof(values)
        places = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        with self.current() as api:
            start = self._mark() if timed else None
            for function, entry, blocks in grids:
                sizes = blocks, 1, 1, *entry.threads, 1, entry.dynamic_shared_bytes
                self.check(api.cuLaunchKernel(function, *sizes, LEGACY_STREAM, places, None))
            if not timed:
                return None
            end = self._mark()

        def nanoseconds() -> int:
            milliseconds = ctypes.c_float()
            with self.current():
                self.check(api.cuEventElapsedTime_v2(byref(milliseconds), start, end))
                for event in (start, end):
                    api.cuEventDestroy_v2(event)
            return round(1e6 * milliseconds.value)

        return nanoseconds

    def _mark(self) -> int:
        event = self.made(self.api.cuEventCreate, Cu.CU_EVENT_DEFAULT)
        self.check(self.api.cuEventRecord(event, LEGACY_STREAM))
        return event

    def finish(self) -> None:
        with self.current() as api:
            self.check(api.cuStreamSynchronize(LEGACY_STREAM))

    def finish_every_stream(self) -> None:
        with capture_lock, self.current() as api:
            self.check(api.cuCtxSynchronize())


@cache
def primary_driver(ordinal: int) -> CudaDriver:
    return CudaDriver(ordinal)


@cache
def driver_in(context: int) -> CudaDriver:
    """Returns the driver for a context that someone else has made."""
    first = primary_driver(0)
    first.check(first.api.cuCtxPushCurrent_v2(context))
    try:
        ordinal = first.made(first.api.cuCtxGetDevice)
    finally:
        first.api.cuCtxPopCurrent_v2(byref(c_uint64()))
    return CudaDriver(ordinal, context)


def _open_executable(package: Package, threads: int) -> Runnable:
    from tensorkiln.runtime.devices.cuda.executable import CudaExecutable

    return CudaExecutable(package, threads)


DEVICE = DeviceKind(primary_driver, lambda target: (0,), open_executable=_open_executable)
