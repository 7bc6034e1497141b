"""Serves the requests that a package's host program makes of its device. `abi.py` defines them."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Context, Request
from tensorkiln.runtime.devices.backlog import Backlog
from tensorkiln.runtime.devices.driver import Stopwatch, check_process, driver_for
from tensorkiln.runtime.devices.loading import host_objects, load_package
from tensorkiln.runtime.devices.requests import serving
from tensorkiln.runtime.manifest import Package

_Words = ctypes.POINTER(ctypes.c_int64)
_Status = ctypes.c_int64 * (1 + abi.DETAIL_WORDS)
"""The number of the first check that failed, and its details."""
_MOST_BLOCKS = (1 << 31) - 1


class LoadedDevice:
    """Holds a package's programs and weights on its device, which all its calls share."""

    def __init__(self, package: Package) -> None:
        self.manifest = package.manifest
        self.driver = driver_for(package.manifest.target)
        self.host_objects = host_objects(package)
        self._held = ExitStack()
        self.functions, self.weights = self._held.enter_context(load_package(self.driver, package))
        self._process = os.getpid()
        self._sessions: list[DeviceSession] = []

    @property
    def launches(self) -> int:
        return sum(session.launches for session in self._sessions)

    def open_session(self, context: ctypes.Array[ctypes.c_int64]) -> DeviceSession:
        session = DeviceSession(self, context)
        self._sessions.append(session)
        return session

    def check_process(self) -> None:
        check_process(self.driver)

    def close(self) -> None:
        if self._process == os.getpid():
            with suppress(DeviceError), self._held:  # A device that has failed frees nothing.
                while self._sessions:
                    self._sessions.pop().close()


class DeviceSession:
    """Serves the device's side of one context."""

    def __init__(self, device: LoadedDevice, context: ctypes.Array[ctypes.c_int64]) -> None:
        self._device, self._driver, self._context = device, device.driver, context
        self.launches = 0
        """Of kernels that the device was really given."""
        self._status = self._driver.allocate(abi.ALIGNMENT)
        self._clear_status()
        self._may_have_failed = False
        self._stopwatches: list[tuple[int, Stopwatch]] = []
        self._backlog = Backlog(self._driver.finish)
        self._is_unfinished = False
        context[Context.DEVICE_WEIGHTS] = device.weights

    def call(self, native_call: Callable[[], int]) -> int:
        """Runs the host program, and gives its status or that of a check that failed before it.

        A call that is stopped does not wait for the device. The next one does instead.
        """
        if self._is_unfinished:
            self._finish()
        self._is_unfinished, self._stopwatches = True, []
        status = serving(self._serve, native_call)
        if status == abi.STOPPED:
            return status
        status = self._finish() or status
        self._is_unfinished = False
        for call, stopwatch in self._stopwatches:
            self._clock(call)[0] += stopwatch()
        return status

    def _finish(self) -> int:
        self._backlog.shorten()
        self._driver.finish()
        return self._failed_check()

    def _serve(self, request: Any) -> None:
        kind, status = request[0], 0
        if kind == Request.LAUNCH:
            self._launch(request)
        elif kind == Request.RESERVE:
            self._reserve(request[1], request[2])
        else:
            status = self._transfer(kind, *request[1:4])
        # The next kernel on the host is not charged for the wait.
        self._context[Context.LAP_START] = time.monotonic_ns()
        self._context[Context.DEVICE_STATUS] = status

    def _clock(self, call: int) -> Any:
        return ctypes.cast(self._context[Context.CLOCK] + 16 * call, _Words)

    def _launch(self, request: Any) -> None:
        call, program = request[1], self._device.manifest.programs[request[2]]
        first = 3 + len(program.entries)
        middle = first + program.pointers
        grids = [
            (self._device.functions[entry.name], entry, blocks)
            for entry, blocks in zip(program.entries, request[3:first], strict=True)
            if blocks > 0
        ]
        if not grids:
            return
        if any(blocks > _MOST_BLOCKS for *_, blocks in grids):
            raise DeviceError(f"{grids[0][1].name} needs more blocks than a GPU can launch.")
        pointers = [self._status, *(address or self._status for address in request[first:middle])]
        words, timed = request[middle : middle + program.words], self._context[Context.CLOCK]
        self._may_have_failed |= program.has_checks
        if stopwatch := self._driver.launch(grids, pointers, words, bool(timed)):
            self._stopwatches.append((call, stopwatch))
            self._clock(call)[1] += 1
        self.launches += 1
        self._backlog.add((call, *request[3:first], *words))

    def _reserve(self, slot: int, size: int) -> None:
        self._backlog.shorten()
        context, position = self._context, Context.SLOTS + 2 * slot
        old, context[position], context[position + 1] = context[position], 0, 0
        if old:
            self._driver.free(old)
        capacity = (size // abi.ALIGNMENT + 1) * abi.ALIGNMENT
        context[position] = self._driver.allocate(capacity)
        context[position + 1] = capacity

    def _transfer(self, kind: int, destination: int, source: int, size: int) -> int:
        driver, status = self._driver, 0
        if kind != Request.COPY:
            self._backlog.shorten()
        if kind == Request.DOWNLOAD:
            status = self._failed_check()
            if size:
                driver.download(destination, source, size)
        elif size:
            (driver.upload if kind == Request.UPLOAD else driver.copy)(destination, source, size)
        return status

    def _failed_check(self) -> int:
        if not self._may_have_failed:
            return 0
        status = _Status()
        self._driver.download(ctypes.addressof(status), self._status, ctypes.sizeof(status))
        if status[0]:
            self._context[Context.DETAILS : Context.DETAILS + abi.DETAIL_WORDS] = list(status)[1:]
            self._clear_status()
        self._may_have_failed = False
        return int(status[0])

    def _clear_status(self) -> None:
        zeros = _Status()
        self._driver.upload(self._status, ctypes.addressof(zeros), ctypes.sizeof(zeros))

    def close(self) -> None:
        slots = (self._context[Context.SLOTS + 2 * n] for n in self._device.manifest.device_slots)
        for address in filter(None, (self._status, *slots)):
            self._driver.free(address)
