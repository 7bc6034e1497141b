"""Defines what the runtime needs of a device, and opens the driver for a target."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.base.errors import DeviceError
from tensorkiln.base.forking import ForkSafeLock
from tensorkiln.base.plugins import Plugins
from tensorkiln.base.target_syntax import has_device
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram, Package

if TYPE_CHECKING:
    from tensorkiln.runtime.executable import Runnable

POISON = 0xFF
"""Fills new memory. It is NaN in every float type, so an element that nothing wrote shows."""

NATIVE_FLOAT64 = "TK_NATIVE_F64"
"""A macro for the device's own float64 type. Without it, OpenCL source uses integers instead."""

Stopwatch: TypeAlias = Callable[[], int]
"""Gives the nanoseconds that some launches took, once they have finished."""

DEVICES = Plugins(
    "tensorkiln.devices",
    {
        "opencl": "tensorkiln.runtime.devices.opencl:DEVICE",
        "cuda": "tensorkiln.runtime.devices.cuda.driver:DEVICE",
        "vta": "tensorkiln.runtime.devices.vta.driver:DEVICE",
    },
    DeviceError,
)
"""The `DeviceKind` of each kind of target."""
_drivers: dict[Hashable, Driver] = {}
_opening = ForkSafeLock()


class Driver(ABC):
    """Drives one device with one queue, which any thread may use.

    Every fault is a `DeviceError`.
    """

    name: str
    max_threads: int
    shared_bytes: int
    process: int
    """The one that opened it."""

    @abstractmethod
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> AbstractContextManager[Mapping[str, Any]]:
        """Loads the programs for the length of a block, and gives each entry's function by name."""

    @abstractmethod
    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        """Allocates memory that holds `POISON`. Offsets may be added to the address.

        The caller promises that nothing but an upload reaches across any offset in `starts`.
        """

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, destination: int, source: int, size: int) -> None:
        """Copies bytes to the device. The host may change the source as soon as this returns."""

    @abstractmethod
    def download(self, destination: int, source: int, size: int) -> None:
        """Copies bytes to the host, and returns once they are there."""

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


class SimulatedDriver(Driver):
    """Drives a device whose times are counted, and not measured."""

    cycle_nanoseconds: int

    @abstractmethod
    def cycles_of(self, function: Any, traffic_bytes: int) -> dict[str, Any]:
        """Describes a function's latest timed launch, as `profile` reports it."""


@dataclass(frozen=True)
class DeviceKind:
    """Says how to open the devices that run the packages of one kind of target."""

    open: Callable[..., Driver]
    arguments: Callable[[Mapping[str, Any]], tuple[Hashable, ...]] = lambda target: ()
    """Gives those of `open`, from a target's JSON. Targets with equal arguments share a driver."""
    is_simulated: bool = False
    """Whether it opens a `SimulatedDriver`."""
    open_executable: Callable[[Package, int], Runnable] | None = None
    """Opens, with so many threads, a package whose manifest says `drives_device`."""


@cache
def _device_kind(name: str) -> DeviceKind | None:
    found = DEVICES.load(name)
    return found if isinstance(found, DeviceKind) else None


def is_simulated(target: Mapping[str, Any]) -> bool:
    """Tells whether the target with this JSON form has a device whose times are counted."""
    device = _device_kind(target["kind"]) if has_device(target) else None
    return device is not None and device.is_simulated


def driver_for(target: Mapping[str, Any]) -> Driver:
    """Returns this process's driver for a target's JSON, or raises `DeviceError`."""
    kind = target["kind"]
    if (device := _device_kind(kind)) is None:
        raise DeviceError(f"There is no driver for {kind!r}.")
    key = kind, device.arguments(target)
    if key not in _drivers:
        with _opening:
            if key not in _drivers:
                driver = device.open(*key[1])
                driver.process = os.getpid()
                _drivers[key] = driver
    check_process(_drivers[key])
    return _drivers[key]


def check_process(driver: Driver) -> None:
    if driver.process != os.getpid():
        raise DeviceError(
            f"{driver.name} was opened before this process was forked, and drivers do not "
            "survive that. Start processes with the method 'spawn'."
        )


def open_driving(package: Package, threads: int) -> Runnable:
    """Opens a package that drives its device itself."""
    kind = package.manifest.target["kind"]
    if not (device := _device_kind(kind)) or not device.open_executable:
        raise DeviceError(f"There is no way to run a package that drives {kind!r} itself.")
    return device.open_executable(package, threads)
