"""Links a package and runs it, as the caller's side of `abi.py`."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tensorkiln.base import affinity
from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError, InternalError, PackageError
from tensorkiln.runtime import abi
from tensorkiln.runtime.grown_state import GrownState, StateFrame
from tensorkiln.runtime.library import Library, host_mismatch
from tensorkiln.runtime.manifest import Manifest, Package, TensorSpec
from tensorkiln.runtime.memory import address_of, adopt, free, no_memory_for
from tensorkiln.runtime.shared_libraries import library_files
from tensorkiln.runtime.signals import watch
from tensorkiln.runtime.signature import Signature
from tensorkiln.runtime.state_layout import StateLayout, StateLayouts

if TYPE_CHECKING:
    from tensorkiln.runtime.devices.session import DeviceSession, LoadedDevice


class Runnable(Protocol):
    """Declares what `Executable` shares with its counterparts for CUDA and under an emulator."""

    manifest: Manifest
    threads: int
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array]

    @property
    def launches(self) -> int: ...

    def time_calls(self, feeds: Mapping[str, Any]) -> Array: ...

    def run(self, feeds: Mapping[str, Any]) -> list[Array]: ...


class StreamRunnable(Runnable, Protocol):
    """Declares what a package that drives its device adds: the caller may name a queue there."""

    def run_on(self, stream: object, feeds: Mapping[str, Any]) -> list[Any]: ...


class CallContext:
    """Holds the native state of one call at a time, with the frame for that call."""

    def __init__(
        self, slots: int, frame_words: int, pool: int, weights: int, device_words: int = 0
    ) -> None:
        count = abi.Context.SLOTS + 2 * slots
        whole = (ctypes.c_int64 * (device_words + count))()
        self.words = (ctypes.c_int64 * count).from_buffer(whole, 8 * device_words)
        self.words[abi.Context.ENTROPY] = int.from_bytes(os.urandom(7))
        self.words[abi.Context.POOL] = pool
        self.words[abi.Context.WEIGHTS] = weights
        self.words[abi.Context.WATCH] = watch.address
        self.frame = (ctypes.c_int64 * frame_words)()
        self.session: DeviceSession | None = None

    def take_slot(self, slot: int) -> int:
        """Empties a slot. The caller must free the memory that it held."""
        position = abi.Context.SLOTS + 2 * slot
        allocation: int = self.words[position]
        self.words[position] = self.words[position + 1] = 0
        return allocation

    def free_slots(self, but: Container[int]) -> None:
        for slot, allocation in enumerate(self.words[abi.Context.SLOTS :: 2]):
            if slot not in but:
                free(allocation)

    def take_output(self, frame: Any, slot: int, output: OutputPlace) -> Array:
        data, *shape = frame[output.words]
        if 0 in shape:
            return np.empty(shape, output.dtype)
        if not (layout := output.layout):
            return adopt(self.take_slot(slot), data, tuple(shape), output.dtype)
        stored = adopt(self.take_slot(slot), data, layout.stored_shape(shape), output.dtype)
        try:
            return layout.unpack(stored, shape)
        except MemoryError:
            raise no_memory_for(output.name, tuple(shape), output.dtype) from None

    def failure(self, manifest: Manifest, status: int) -> BaseException:
        self.words[abi.Context.FAILED_CHECK] = 0
        if status == abi.STOPPED:
            return watch.take_error()
        return failure_of(manifest, status, self.words[:])


class OutputPlace:
    """Says where an output is in the frame, and what to make of it."""

    def __init__(
        self, spec: TensorSpec, index: int, frame_position: int, layout: StateLayout | None
    ) -> None:
        self.index, self.layout = index, layout
        self.name = spec.name
        self.dtype = DTYPES[spec.dtype].numpy
        self.slot, self.device_slot = spec.slot, spec.device_slot or 0
        self.shape: tuple[Any, ...] = spec.shape
        self.is_symbolic = any(isinstance(size, str) for size in spec.shape)
        self.words = slice(frame_position, frame_position + 1 + len(spec.shape))
        self.blank_words = (0,) * (1 + len(spec.shape))


class Executable:
    """Runs a package in this process, safely from several threads and after `fork`.

    It takes no lock. Each call pops a context off a list and puts it back, and both steps are
    atomic.
    """

    def __init__(self, package: Package, threads: int) -> None:
        manifest = package.manifest
        if mismatch := host_mismatch(manifest):
            raise PackageError(mismatch)
        self.manifest = manifest
        self.threads = threads
        self.allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
        """Gives the memory for a result whose shape is known before the run."""
        self._weights = package.weights
        self._signature = Signature(manifest.inputs)

        self._frame_words = sum(1 + len(spec.shape) for spec in manifest.inputs)
        self._outputs: list[OutputPlace] = []
        self._layouts = layouts = StateLayouts(manifest)
        for index, spec in enumerate(manifest.outputs):
            self._outputs.append(
                OutputPlace(spec, index, self._frame_words, layouts.outputs.get(index))
            )
            self._frame_words += 1 + len(spec.shape)
        self._fill_frame = struct.Struct(f"{self._frame_words}q").pack_into
        self._other_outputs = [output for output in self._outputs if output.layout is None]
        self.state_frame = StateFrame(manifest, layouts) if layouts.inputs else None
        """For making a `GrownState`, if any state grows in place."""

        self.device: LoadedDevice | None = None
        if manifest.has_device:
            from tensorkiln.runtime.devices import requests, session

            self.device = session.LoadedDevice(package)
            library = Library(self.device.host_objects, device=requests.SERVER_ADDRESS)
        else:
            library = Library(package.objects, library_files(manifest))
        self._library = library
        self._native_run: Callable[[Any, Any], int] | None = None
        """None until the first run in this process."""
        self._pool: int = library.pool_create(threads)
        if not self._pool:
            library.close()
            raise PackageError("There is no memory for the model's thread pool.")
        self._contexts: list[CallContext] = []
        self._idle_contexts: list[CallContext] = []
        self._first_draws = first_draws()
        release = weakref.finalize(self, _release, library, self._pool, self._contexts, self.device)
        release.atexit = False  # A daemon thread may still be inside the code at exit.
        _executables.add(self)

    @property
    def launches(self) -> int:
        """Counts the kernels that have run so far, over all calls and threads."""
        on_host = sum(context.words[abi.Context.LAUNCHES] for context in self._contexts)
        return on_host + (self.device.launches if self.device else 0)

    def time_calls(self, feeds: Mapping[str, Any]) -> Array:
        """Runs once, and returns a row of nanoseconds and launches for each of `Manifest.calls`."""
        clock = np.zeros((len(self.manifest.calls), 2), np.int64)
        self.run(feeds, address_of(clock))
        return clock

    def run(
        self, feeds: Mapping[str, Any], clock: int = 0, state: GrownState | None = None
    ) -> list[Array]:
        """Runs once. Tensors that `state` holds are not fed, and their results are None."""
        # `stored` holds any copies that were made, and must outlive the native call.
        try:
            if state and self.state_frame:
                inputs, sizes = self.state_frame.other_inputs.bind(feeds, state.symbols())
                stored, outputs = inputs, self._other_outputs
            else:
                inputs, sizes = self._signature.bind(feeds)
                stored, outputs = self._layouts.packed(inputs), self._outputs
        except MemoryError as error:
            raise InputError(f"There is no memory for a dense copy of an input. {error}") from None
        words: list[int] = []
        for number, array in enumerate(inputs):
            words.append(address_of(stored[number]))
            words += array.shape

        results: list[Any] = [None] * len(self._outputs)
        for output in outputs:
            if output.slot is None:
                shape = output.shape
                if output.is_symbolic:
                    shape = tuple(sizes.get(size, size) for size in shape)
                try:
                    result = self.allocate(shape, output.dtype)
                except (MemoryError, ValueError):  # The latter is for a size past 63 bits.
                    raise no_memory_for(output.name, shape, output.dtype) from None
                words.append(address_of(result))
                words += shape
                results[output.index] = result
            else:
                words += output.blank_words

        if self.device:
            self.device.check_process()
        try:
            context = self._idle_contexts.pop()
        except IndexError:
            context = self._new_context()
        try:
            context.words[abi.Context.CLOCK] = clock
            if state:
                frame = state.frame(words)
            else:
                self._fill_frame(frame := context.frame, 0, *words)
            native_run = self._native_run or self._first_run
            if context.session:
                status = context.session.call(partial(native_run, context.words, frame))
            else:
                status = native_run(context.words, frame)
            if status:
                raise context.failure(self.manifest, status)
            for output in outputs:
                if output.slot is not None:
                    results[output.index] = context.take_output(frame, output.slot, output)
        finally:
            self._idle_contexts.append(context)
        return results

    def _first_run(self, context: Any, frame: Any) -> int:
        """Makes a process's first call, with the calling thread unpinned.

        Workers inherit the CPUs of the thread that starts them, which OpenMP may have pinned.
        """
        with affinity.unpinned() as was_pinned:
            if was_pinned and self._library.pool_start:
                self._library.pool_start(self._pool)
            status: int = self._library.run(context, frame)
        self._native_run = self._library.run
        return status

    def _new_context(self) -> CallContext:
        weights = address_of(self._weights)
        context = CallContext(self.manifest.slots, self._frame_words, self._pool, weights)
        context.words[abi.Context.DRAWS] = next(self._first_draws)
        context.session = self.device.open_session(context.words) if self.device else None
        self._contexts.append(context)
        return context


def first_draws() -> Iterator[int]:
    """Yields the `DRAWS` of each new context of a model."""
    return itertools.count(step=1 << 38)


def open_natively(package: Package, threads: int) -> Runnable:
    """Opens a package in this process, or raises `PackageError` or `DeviceError`."""
    if package.manifest.drives_device:
        from tensorkiln.runtime.devices.driver import open_driving

        return open_driving(package, threads)
    return Executable(package, threads)


_executables: weakref.WeakSet[Executable] = weakref.WeakSet()


def _forget_first_runs() -> None:
    for executable in _executables:
        executable._native_run = None


os.register_at_fork(after_in_child=_forget_first_runs)


def failure_of(manifest: Manifest, status: int, context: Sequence[int]) -> Exception:
    """Returns the error for a status of `tk_run`, from the words that it left in its context."""
    if not 1 <= status <= len(manifest.failures):
        return InternalError(f"Generated code returned the unknown status {status}.")
    return InputError(
        "".join(
            piece if isinstance(piece, str) else str(context[abi.Context.DETAILS + piece])
            for piece in manifest.failures[status - 1].message
        )
    )


def _release(
    library: Library, pool: int, contexts: list[CallContext], device: LoadedDevice | None
) -> None:
    # The pool's threads run the library's code, so they must be gone before it is.
    library.pool_destroy(pool)
    for context in contexts:
        context.free_slots(but=device.manifest.device_slots if device else ())
    library.close()
    if device:
        device.close()
