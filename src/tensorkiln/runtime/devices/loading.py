"""Puts a package's programs and weights on a device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorkiln.base.errors import DeviceError, PackageError
from tensorkiln.runtime import abi
from tensorkiln.runtime.devices.driver import Driver
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.memory import address_of


def host_objects(package: Package) -> tuple[bytes, ...]:
    """Returns the objects that are linked into this process. The device's code follows them."""
    if (count := len(package.objects) - len(package.manifest.programs)) < 0:
        raise PackageError("The package lacks the code of its device.")
    return package.objects[:count]


@contextmanager
def load_package(driver: Driver, package: Package) -> Iterator[tuple[Mapping[str, Any], int]]:
    """Gives each entry's function by name, and the address of the weights, for a block's length."""
    manifest, size = package.manifest, package.weights.nbytes
    for entry in (entry for program in manifest.programs for entry in program.entries):
        if excess := entry.exceeds(driver.max_threads, driver.shared_bytes):
            raise DeviceError(
                f"On {driver.name}, {excess}. Compile the model with "
                f"-max-threads-per-block={min(driver.max_threads, 1024)} "
                f"-max-shared-memory-per-block={driver.shared_bytes}."
            )
    code = package.objects[len(host_objects(package)) :]
    with driver.load(manifest.target, manifest.programs, code) as functions:
        weights = driver.allocate(size + abi.ALIGNMENT, (*manifest.weight_starts, size))
        try:
            if size:
                driver.upload(weights, address_of(package.weights), size)
            yield functions, weights
        finally:
            driver.free(weights)
