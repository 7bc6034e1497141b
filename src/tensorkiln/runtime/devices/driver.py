"""What the runtime needs of a device."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from tensorkiln.base.errors import DeviceError
from tensorkiln.base.forking import Turns
from tensorkiln.base.target_syntax import parse_target
from tensorkiln.base.vta import Vta
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram

POISON = 0xFF
"""Fills new memory. It is NaN in every float type, so an element that nothing wrote shows."""

NATIVE_FLOAT64 = "TK_NATIVE_F64"
"""A macro for the device's own float64 type. Without it, OpenCL source uses integers instead."""

Stopwatch: TypeAlias = Callable[[], int]
"""Gives the nanoseconds that some launches took, once they have finished."""

_MODULES = {
    "opencl": "tensorkiln.runtime.devices.opencl",
    "cuda": "tensorkiln.runtime.devices.cuda",
    "vta": "tensorkiln.runtime.devices.vta.driver",
}
"""Each has `open_driver`."""
_drivers: dict[tuple[Any, ...], tuple[int, Driver]] = {}
_opening = Turns()


class Driver(ABC):
    """One device with one queue, which any thread may use. Every fault is a `DeviceError`."""

    name: str
    max_threads: int
    shared_bytes: int

    @abstractmethod
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> AbstractContextManager[Mapping[str, Any]]:
        """Each entry's function, by name."""

    @abstractmethod
    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        """An address, to which offsets may be added. The memory holds `POISON`.

        The caller promises that nothing but an upload reaches across any offset in `starts`.
        """

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, destination: int, source: int, size: int) -> None:
        """The host may change the source as soon as it returns."""

    @abstractmethod
    def download(self, destination: int, source: int, size: int) -> None:
        """Returns once the data is there."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def launch(
        self,
        grids: Sequence[tuple[Any, DeviceEntry, int]],
        pointers: Sequence[int],
        words: Sequence[int],
        timed: bool,
    ) -> Stopwatch | None:
        """Queues each function on so many blocks."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all that is queued."""

    def out_of_memory(self, size: int) -> DeviceError:
        return DeviceError(
            f"{self.name} has too little memory for another {size:,} bytes. Use a smaller batch, "
            "or free the memory that other models and programs hold."
        )


def driver_for(target: Mapping[str, Any]) -> Driver:
    """The one of this process, for a target's JSON. Raises `DeviceError` if there is none."""
    kind = target["kind"]
    if kind not in _MODULES:
        raise DeviceError(f"There is no driver for {kind!r}.")
    key = (kind, Vta.of(parse_target(target)[1])) if kind == "vta" else (kind,)
    if key not in _drivers:
        with _opening:
            if key not in _drivers:
                module = importlib.import_module(_MODULES[kind])
                _drivers[key] = os.getpid(), module.open_driver(*key[1:])
    process, driver = _drivers[key]
    if process != os.getpid():
        raise DeviceError(
            f"The {kind} device was opened before this process was forked, and drivers do not "
            "survive that. Start processes with the method 'spawn'."
        )
    return driver
