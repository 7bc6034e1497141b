"""Drives an OpenCL device, through pyopencl."""

from __future__ import annotations

import bisect
import ctypes
import functools
import itertools
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from tensorkiln.base.errors import DeviceError
from tensorkiln.base.text import quote_all
from tensorkiln.runtime.devices.driver import NATIVE_FLOAT64, POISON, DeviceKind, Driver, Stopwatch
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram

P = ParamSpec("P")
R = TypeVar("R")

CHOICE = "TENSORKILN_OPENCL_DEVICE"

_FLOAT64 = "cl_khr_fp64"
_OFFSET_BITS = 40
"""An address is the number of an allocation, above an offset into it."""
_word = struct.Struct("q").pack


def open_driver() -> Driver:
    try:
        import pyopencl as cl
    except ImportError as error:
        raise DeviceError(
            f"The target opencl needs pyopencl: pip install 'tensorkiln[opencl]'. ({error})"
        ) from None
    try:
        found = _by_name([x for platform in cl.get_platforms() for x in _devices(cl, platform)])
    except cl.Error:
        found = {}
    if not found:
        raise DeviceError(
            "This machine has no OpenCL platform with a device. Install the GPU's driver, or to "
            "run on the CPU, PoCL: apt-get install pocl-opencl-icd."
        )
    wanted = os.environ.get(CHOICE, "")
    names = [name for name in found if wanted.lower() in name.lower()]
    if not names:
        raise DeviceError(f"{CHOICE} is {wanted!r}, and the devices are {quote_all(found)}.")
    name = max(names, key=lambda name: bool(found[name].type & cl.device_type.GPU))
    return _OpenCl(cl, name, found[name])


def _devices(cl: Any, platform: Any) -> list[Any]:
    try:
        return list(platform.get_devices())
    except cl.Error:  # A vendor's library is installed, and its hardware is not.
        return []


def _by_name(devices: Sequence[Any]) -> dict[str, Any]:
    """Maps names to devices, and numbers from 1 those that share a name."""
    names = [f"{device.name} ({device.platform.name})" for device in devices]
    return {
        name + f" #{names[: position + 1].count(name)}" * (names.count(name) > 1): devices[position]
        for position, name in enumerate(names)
    }


def _reported(
    method: Callable[Concatenate[_OpenCl, P], R],
) -> Callable[Concatenate[_OpenCl, P], R]:
    @functools.wraps(method)
    def checked(self: _OpenCl, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(self, *args, **kwargs)
        except self.cl.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from None

    return checked


class _OpenCl(Driver):
    def __init__(self, cl: Any, name: str, device: Any) -> None:
        self.cl, self.name, self._device = cl, name, device
        self.max_threads, self.shared_bytes = device.max_work_group_size, device.local_mem_size
        self.has_float64 = _FLOAT64 in device.extensions
        self.most_buffer_bytes = device.max_mem_alloc_size
        self._allocations: dict[int, tuple[list[int], list[Any]]] = {}
        """For each, the buffers that make it up and the offset at which each starts."""
        self._numbers = itertools.count(1)
        self._launching = threading.Lock()
        """A function holds its arguments until it is queued."""
        self._connect()

    @_reported
    def _connect(self) -> None:
        self._context = self.cl.Context([self._device])
        profiling = self.cl.command_queue_properties.PROFILING_ENABLE
        self._queue = self.cl.CommandQueue(self._context, properties=profiling)

    @contextmanager
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> Iterator[Mapping[str, Any]]:
        names = [entry.name for program in programs for entry in program.entries]
        yield self._build(b"".join(code).decode(), names) if names else {}

    @_reported
    def _build(self, source: str, names: Sequence[str]) -> Mapping[str, Any]:
        cl, device = self.cl, self._device
        if self.has_float64:
            enable = f"#pragma OPENCL EXTENSION {_FLOAT64} : enable"
            source = f"{enable}\n#define {NATIVE_FLOAT64} double\n{source}"
        elif _FLOAT64 in source:
            raise DeviceError(
                f"The package is from an earlier release and needs float64, which {self.name} "
                "does not have. Compile the model again, and it will not."
            )
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # Drivers keep caches of their own.
            program = cl.Program(self._context, source).build(options, cache_dir=False)
        return {name: cl.Kernel(program, name) for name in names}

    @_reported
    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        """Allocates memory in as few buffers as the device's limit on the size of one allows."""
        cl, cuts, buffers = self.cl, [0], []
        for start, end in itertools.pairwise([*sorted({x for x in starts if x < size}), size]):
            if end - cuts[-1] > self.most_buffer_bytes and start > cuts[-1]:
                cuts.append(start)
        if size > min(self._device.global_mem_size, 1 << _OFFSET_BITS):
            raise self.out_of_memory(size)
        for length in (end - start for start, end in itertools.pairwise([*cuts, size])):
            if length > self.most_buffer_bytes:
                raise DeviceError(
                    f"The model needs a buffer of {length:,} bytes, and {self.name} allows "
                    f"{self.most_buffer_bytes:,} in one. Each tensor has to fit: use a smaller "
                    "batch or narrower weights, and compile the model again."
                )
            try:
                buffers.append(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, length))
                cl.enqueue_fill_buffer(self._queue, buffers[-1], np.uint8(POISON), 0, length).wait()
            except cl.MemoryError:
                raise self.out_of_memory(size) from None
        number = next(self._numbers)
        self._allocations[number] = cuts, buffers
        return number << _OFFSET_BITS

    def free(self, address: int) -> None:
        del self._allocations[address >> _OFFSET_BITS]  # Queued work keeps its buffers alive.

    def _place(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        cuts, buffers = self._allocations[number]
        position = bisect.bisect(cuts, offset) - 1
        return buffers[position], offset - cuts[position]

    @_reported
    def upload(self, destination: int, source: int, size: int) -> None:
        done = 0
        while done < size:
            buffer, offset = self._place(destination + done)
            length = min(size - done, buffer.size - offset)
            data = _host(source + done, length or size)  # Past the end, OpenCL refuses it.
            self.cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)
            done += length

    @_reported
    def download(self, destination: int, source: int, size: int) -> None:
        buffer, offset = self._place(source)
        self.cl.enqueue_copy(self._queue, _host(destination, size), buffer, src_offset=offset)

    @_reported
    def copy(self, destination: int, source: int, size: int) -> None:
        (to, at), (buffer, offset) = self._place(destination), self._place(source)
        self.cl.enqueue_copy(
            self._queue, to, buffer, byte_count=size, src_offset=offset, dst_offset=at
        )

    @_reported
    def launch(
        self,
        grids: Sequence[tuple[Any, DeviceEntry, int]],
        pointers: Sequence[int],
        words: Sequence[int],
        timed: bool,
    ) -> Stopwatch | None:
        arguments: list[Any] = []
        for buffer, offset in map(self._place, pointers):
            arguments += buffer, _word(offset)
        arguments += map(_word, words)
        events = []
        with self._launching:
            for function, entry, blocks in grids:
                for position, argument in enumerate(arguments):
                    function.set_arg(position, argument)
                x, y = entry.threads
                grid = (blocks * x, y)
                events.append(self.cl.enqueue_nd_range_kernel(self._queue, function, grid, (x, y)))
        return (lambda: sum(x.profile.end - x.profile.start for x in events)) if timed else None

    @_reported
    def finish(self) -> None:
        self._queue.finish()


def _host(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


DEVICE = DeviceKind(open_driver)
