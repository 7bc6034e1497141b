"""Runs a package for AArch64 on another architecture. Its results are true, and its times not."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.base import host
from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.export import qemu
from tensorkiln.export.emulator import Emulator
from tensorkiln.runtime import abi
from tensorkiln.runtime.executable import Runnable, failure_of, open_natively
from tensorkiln.runtime.manifest import Manifest, Package
from tensorkiln.runtime.memory import no_memory_for
from tensorkiln.runtime.model import Model, open_with, package_of
from tensorkiln.runtime.signature import Signature
from tensorkiln.runtime.state_layout import StateLayouts


def needs_emulation(manifest: Manifest) -> bool:
    return manifest.architecture == qemu.ARCHITECTURE != host.architecture()


def open_executable(package: Package, threads: int) -> Runnable:
    """Opens the package in this process or, if it `needs_emulation`, under qemu.

    Raises `PackageError` if neither can run it, and `ToolError` if something must be installed.
    """
    kind = EmulatedExecutable if needs_emulation(package.manifest) else open_natively
    return kind(package, threads)


def emulate_if_foreign(model: Model) -> Model:
    """Lets a model that `needs_emulation` run, and returns it."""
    if needs_emulation(package_of(model).manifest):
        open_with(model, EmulatedExecutable)
    return model


class EmulatedExecutable:
    """Runs a package under qemu, as the counterpart of `Executable`.

    Calls take turns, and one after a crash starts afresh.
    """

    def __init__(self, package: Package, threads: int) -> None:
        self.manifest = package.manifest
        self.threads = threads
        self.launches = 0
        self.allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
        """Gives the memory for a result whose shape is known. The code sees what it holds."""
        self._package = package
        self._signature = Signature(package.manifest.inputs)
        self._locks: dict[int, threading.Lock] = {}
        self._instances = {os.getpid(): _Instance(package, threads)}
        """Both are by process, so that a forked child gets its own."""

    def time_calls(self, feeds: Mapping[str, Any]) -> Array:
        clock = np.zeros((len(self.manifest.calls), 2), np.int64)
        self._run(feeds, clock)
        return clock

    def run(self, feeds: Mapping[str, Any]) -> list[Array]:
        return self._run(feeds, None)

    def _run(self, feeds: Mapping[str, Any], clock: Array | None) -> list[Array]:
        inputs, sizes = self._signature.bind(feeds)
        results: list[Any] = [None] * len(self.manifest.outputs)
        for number, spec in enumerate(self.manifest.outputs):
            if spec.slot is None:
                shape = tuple(sizes[x] if isinstance(x, str) else x for x in spec.shape)
                try:
                    results[number] = self.allocate(shape, DTYPES[spec.dtype].numpy)
                except (MemoryError, ValueError):
                    raise no_memory_for(spec.name, shape, DTYPES[spec.dtype].numpy) from None

        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            instance = self._instances.pop(process, None) or _Instance(self._package, self.threads)
            try:
                status = instance.call(inputs, results, clock)
            except BaseException:  # It is dead, or in the middle of a message.
                instance.emulator.close()
                raise
            self._instances[process] = instance
            self.launches += int(instance.context[abi.Context.LAUNCHES])
            if status:
                raise failure_of(self.manifest, status, instance.context.tolist())
        return results


class _Instance:
    """Holds an emulated process with the weights, a pool and one context."""

    def __init__(self, package: Package, threads: int) -> None:
        self.emulator = emulator = Emulator(package)
        self._outputs = package.manifest.outputs
        self._layouts = StateLayouts(package.manifest)
        size = package.weights.nbytes
        weights = emulator.allocate(size + -size % abi.ALIGNMENT)
        emulator.write(weights, package.weights)
        self.context = np.zeros(abi.Context.SLOTS + 2 * package.manifest.slots, np.int64)
        self.context[abi.Context.POOL] = emulator.create_pool(threads)
        self.context[abi.Context.WEIGHTS] = weights
        self.context[abi.Context.ENTROPY] = int.from_bytes(os.urandom(7))
        self._context_address = emulator.allocate(self.context.nbytes)

    def call(self, inputs: list[Array], results: list[Any], clock: Array | None) -> int:
        """Runs the code, fills in `results` and returns the status.

        A None in `results` stands for one that the code allocates.
        """
        emulator = self.emulator
        lent: list[tuple[int, int]] = []

        def lend(array: Array) -> int:
            address = emulator.allocate(array.nbytes)
            emulator.write(address, array)
            lent.append((address, array.nbytes))
            return address

        stored = zip(inputs, self._layouts.packed(inputs), strict=True)
        words = [word for array, data in stored for word in (lend(data), *array.shape)]
        starts = []
        for spec, result in zip(self._outputs, results, strict=True):
            starts.append(len(words))
            words += (
                [0] * (1 + len(spec.shape)) if result is None else [lend(result), *result.shape]
            )
        frame = np.array(words, np.int64)
        frame_address = lend(frame)
        self.context[abi.Context.CLOCK] = clock_address = 0 if clock is None else lend(clock)
        self.context[abi.Context.LAUNCHES] = 0
        emulator.write(self._context_address, self.context)

        status = emulator.run(self._context_address, frame_address)
        emulator.read(self._context_address, self.context)
        if not status:
            emulator.read(frame_address, frame)
            for number, (spec, start) in enumerate(zip(self._outputs, starts, strict=True)):
                address, *shape = frame[start : start + 1 + len(spec.shape)].tolist()
                layout = self._layouts.outputs.get(number)
                if results[number] is None:
                    whole = layout.stored_shape(shape) if layout else shape
                    results[number] = np.empty(whole, DTYPES[spec.dtype].numpy)
                emulator.read(address, results[number])
                if layout:
                    results[number] = layout.unpack(results[number], shape)
            if clock is not None:
                emulator.read(clock_address, clock)
        for address, size in lent:
            emulator.release(address, size)
        return status
