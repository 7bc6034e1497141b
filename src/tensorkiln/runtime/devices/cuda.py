"""Drives an NVIDIA GPU, through the driver API in cuda-bindings."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.cuda_code import CudaCode
from tensorkiln.runtime.devices.driver import POISON, DeviceKind, Driver, Stopwatch
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram

_STREAM = 0
"""The default one, which the plain copies are ordered with."""


def open_driver() -> Driver:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            f"The target cuda needs cuda-bindings: pip install 'tensorkiln[cuda]'. ({error})"
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "This machine has no NVIDIA driver, so it can compile for cuda but not run it."
        ) from None
    if status:
        raise DeviceError(f"The NVIDIA driver finds no GPU that it can use: {status.name}.")
    return _Cuda(driver)


class _Cuda(Driver):
    def __init__(self, api: Any) -> None:
        self._api, self.name = api, "The GPU"
        device = self._checked(api.cuDeviceGet(0))
        self.name = self._checked(api.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()

        def attribute(name: str) -> int:
            key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._checked(api.cuDeviceGetAttribute(key, device)))

        self.max_threads = attribute("MAX_THREADS_PER_BLOCK")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._arch = tuple(attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self._context = self._checked(api.cuDevicePrimaryCtxRetain(device))

    def _checked(self, reply: tuple[Any, ...]) -> Any:
        if reply[0]:
            raise DeviceError(f"{self.name} failed: {reply[0].name}.")
        return reply[-1]

    @contextmanager
    def _current(self) -> Iterator[Any]:
        """Lends this thread our context, and then gives it back the one that it had, if any."""
        self._checked(self._api.cuCtxPushCurrent(self._context))
        try:
            yield self._api
        finally:
            self._api.cuCtxPopCurrent()

    @contextmanager
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> Iterator[Mapping[str, Any]]:
        functions = {}
        with ExitStack() as modules:
            with self._current() as api:
                for program, data in zip(programs, code, strict=True):
                    module = self._module(CudaCode.from_bytes(data), target)
                    modules.callback(self._unload, module)
                    for entry in program.entries:
                        found = api.cuModuleGetFunction(module, entry.name.encode())
                        function = functions[entry.name] = self._checked(found)
                        if size := entry.dynamic_shared_bytes:
                            keys = api.CUfunction_attribute
                            key = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                            self._checked(api.cuFuncSetAttribute(function, key, size))
            yield functions

    def _module(self, code: CudaCode, target: Mapping[str, Any]) -> Any:
        """Loads the cubin, or has the driver build the PTX if the cubin is for another GPU."""
        api, results = self._api, self._api.CUresult
        reply = api.cuModuleLoadData(code.cubin)
        if reply[0] != results.CUDA_ERROR_NO_BINARY_FOR_GPU:
            return self._checked(reply)
        own, wanted = 10 * self._arch[0] + self._arch[1], int(target["arch"].removeprefix("sm_"))
        if code.ptx and own >= wanted:
            reply = api.cuModuleLoadData(code.ptx + b"\0")
            if reply[0] != results.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
                return self._checked(reply)
        raise DeviceError(
            f"The package is for sm_{wanted}, and {self.name} is sm_{own}. "
            f"Compile the model with the target 'cuda -arch=sm_{own}'."
        )

    def _unload(self, module: Any) -> None:
        with self._current() as api:
            api.cuModuleUnload(module)

    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        with self._current() as api:
            reply = api.cuMemAlloc(size)
            if reply[0] == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self.out_of_memory(size)
            address = int(self._checked(reply))
            self._checked(api.cuMemsetD8(address, POISON, size))
        return address

    def free(self, address: int) -> None:
        self.finish()
        with self._current() as api:
            self._checked(api.cuMemFree(address))

    def upload(self, destination: int, source: int, size: int) -> None:
        with self._current() as api:
            self._checked(api.cuMemcpyHtoD(destination, source, size))

    def download(self, destination: int, source: int, size: int) -> None:
        with self._current() as api:
            self._checked(api.cuMemcpyDtoH(destination, source, size))

    def copy(self, destination: int, source: int, size: int) -> None:
        with self._current() as api:
            self._checked(api.cuMemcpyDtoD(destination, source, size))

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
        with self._current() as api:
            start = self._mark() if timed else None
            for function, entry, blocks in grids:
                sizes = blocks, 1, 1, *entry.threads, 1, entry.dynamic_shared_bytes
                self._checked(
                    api.cuLaunchKernel(function, *sizes, _STREAM, ctypes.addressof(places), 0)
                )
            if not timed:
                return None
            end = self._mark()

        def nanoseconds() -> int:
            with self._current():
                milliseconds = self._checked(api.cuEventElapsedTime(start, end))
                for event in (start, end):
                    api.cuEventDestroy(event)
            return round(1e6 * float(milliseconds))

        return nanoseconds

    def _mark(self) -> Any:
        event = self._checked(self._api.cuEventCreate(0))
        self._checked(self._api.cuEventRecord(event, _STREAM))
        return event

    def finish(self) -> None:
        with self._current() as api:
            self._checked(api.cuStreamSynchronize(_STREAM))


DEVICE = DeviceKind(open_driver)
