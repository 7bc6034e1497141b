"""Runs a package that drives an NVIDIA GPU itself, with one native call for each run."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import DeviceError, InputError, PackageError
from tensorkiln.base.forking import ForkSafeLock
from tensorkiln.base.notices import warn
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Context, Residence
from tensorkiln.runtime.devices.cuda.api import error_name, started_api
from tensorkiln.runtime.devices.cuda.call_context import CudaCallContext
from tensorkiln.runtime.devices.cuda.callers import driver_for_tensors, stream_handle
from tensorkiln.runtime.devices.cuda.driver import CudaDriver, capture_lock
from tensorkiln.runtime.devices.cuda.graphs import GraphWords
from tensorkiln.runtime.devices.cuda.loaded import LoadedOnGpu
from tensorkiln.runtime.devices.cuda.result_pool import BlockLease, ResultBlock
from tensorkiln.runtime.devices.cuda.tensor import CudaTensor, QueuedRun
from tensorkiln.runtime.devices.cuda_abi import (
    LEGACY_STREAM,
    UNCAPTURABLE,
    CapturedGraph,
    Queue,
    QueueFault,
)
from tensorkiln.runtime.devices.dlpack import BorrowedTensor, is_on_device
from tensorkiln.runtime.devices.driver import check_process, driver_for
from tensorkiln.runtime.devices.loading import host_objects
from tensorkiln.runtime.executable import OutputPlace
from tensorkiln.runtime.library import Library, host_mismatch
from tensorkiln.runtime.manifest import Package, TensorSpec
from tensorkiln.runtime.memory import address_of, no_memory_for
from tensorkiln.runtime.results import read_by_grouping
from tensorkiln.runtime.shared_libraries import library_files
from tensorkiln.runtime.signature import Signature, conform, wrong_type

_BYTES_PER_LAUNCH = 1 << 20
"""A GPU copies more than this while the driver takes one launch."""


class _GpuCall:
    """Collects what one run hands to the native code."""

    def __init__(self, loaded: LoadedOnGpu, context: CudaCallContext, stream: int) -> None:
        self.loaded, self.context, self.stream = loaded, context, stream
        self.words: list[int] = []
        self.residences: list[Residence] = []
        self.addresses: list[int] = []
        """As `graphs.Addresses`."""
        self.bytes_in_place = 0
        self.needs_fence = False
        self.leases: dict[int, BlockLease] = {}
        """By the output's position."""

    def add(self, address: int, shape: Sequence[int], residence: Residence, size: int = 0) -> None:
        self.words += address, *shape
        self.residences.append(residence)
        is_in_place = residence is Residence.DEVICE
        self.addresses.append(address if is_in_place else 0)
        self.bytes_in_place += size if is_in_place else 0

    def take_block(self, size: int) -> ResultBlock:
        block = self.loaded.results.take(size, self.stream)
        self.needs_fence |= not block.is_ordered_on(self.stream)
        block.note_use(self.stream)
        return block


class _DeviceLaunches:
    def __init__(self, loaded: Mapping[int, LoadedOnGpu]) -> None:
        self._loaded = loaded

    def contexts(self) -> list[CudaCallContext]:
        return [context for each in list(self._loaded.values()) for context in each.contexts]

    @property
    def launches(self) -> int:
        return sum(context.queue[Queue.DEVICE_LAUNCHES] for context in self.contexts())


class CudaExecutable:
    """Runs a package in any CUDA context, safely from several threads."""

    def __init__(self, package: Package, threads: int) -> None:
        manifest = self.manifest = package.manifest
        if mismatch := host_mismatch(manifest):
            raise PackageError(mismatch)
        self.threads, self._package = threads, package
        self.allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
        self._first_driver = driver_for(manifest.target)
        self._signature = Signature(manifest.inputs)
        words = sum(1 + len(spec.shape) for spec in manifest.inputs)
        self._outputs: list[OutputPlace] = []
        for index, spec in enumerate(manifest.outputs):
            self._outputs.append(OutputPlace(spec, index, words, None))
            words += 1 + len(spec.shape)
        self._frame_words = words + len(manifest.inputs) + len(manifest.outputs)
        self._fill_frame = struct.Struct(f"{self._frame_words}q").pack_into
        self._for_host = read_by_grouping(manifest)

        self._library = Library(
            host_objects(package), library_files(manifest), driver=started_api()
        )
        if self._library.device_run is None:
            raise PackageError("The package lacks the code that drives its device.")
        self._native_run = self._library.device_run
        self._loaded: dict[int, LoadedOnGpu] = {}
        self._loading = ForkSafeLock()
        self.device = _DeviceLaunches(self._loaded)
        self._loaded_by(driver_for_tensors({}))

    @property
    def launches(self) -> int:
        """Counts the kernels that have been queued so far, over all calls and threads."""
        on_host = sum(context.words[Context.LAUNCHES] for context in self.device.contexts())
        return on_host + self.device.launches

    def time_calls(self, feeds: Mapping[str, Any]) -> Array:
        """Runs once, and returns a row of nanoseconds and launches for each of `Manifest.calls`."""
        clock = np.zeros((len(self.manifest.calls), 2), np.int64)
        self.run_on(None, feeds, address_of(clock))
        return clock

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self.run_on(None, feeds)

    def run_on(self, stream: object, feeds: Mapping[str, Any], clock: int = 0) -> list[Any]:
        """Runs once. If an input is on a GPU, so are the results, which may not be written yet."""
        check_process(self._first_driver)
        named = None if stream is None else stream_handle(stream)
        on_gpu: dict[str, BorrowedTensor] = {}
        take = partial(_take_input, on_gpu, named or LEGACY_STREAM)
        try:
            inputs, sizes = self._signature.bind(feeds, None, take)
            if on_gpu:  # The caller may change an array before the GPU has read it.
                inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
        except MemoryError as error:
            raise InputError(f"There is no memory for a dense copy of an input. {error}") from None
        loaded = self._loaded_by(driver_for_tensors(on_gpu))
        context = loaded.take_context()
        try:
            usual = LEGACY_STREAM if on_gpu else context.queue[Queue.OWN_STREAM]
            call = _GpuCall(loaded, context, named or usual)
            _add_inputs(call, inputs)
            results = [self._add_output(call, x, sizes, bool(on_gpu)) for x in self._outputs]
            context.keep_for_next_run(inputs)
            context.words[Context.CLOCK] = clock
            context.queue[Queue.WAITS] = not on_gpu
            self._call(call, None if clock else self._graph_for(call))
            self._collect(call, results, bool(on_gpu))
        finally:
            context.drop_finished()
            loaded.give_back(context)
        return results

    def _loaded_by(self, driver: CudaDriver) -> LoadedOnGpu:
        if driver.context not in self._loaded:
            with self._loading:
                if driver.context not in self._loaded:
                    self._loaded[driver.context] = LoadedOnGpu(
                        driver, self._package, self._library, self.threads, self._frame_words
                    )
        return self._loaded[driver.context]

    def _add_output(
        self, call: _GpuCall, output: OutputPlace, sizes: Mapping[str, int], on_gpu: bool
    ) -> Any:
        """Finds memory for an output. Returns it if it is an array whose shape is known."""
        on_gpu = on_gpu and output.index not in self._for_host
        if output.slot is not None:
            call.add(0, output.blank_words[1:], Residence.DEVICE if on_gpu else Residence.HOST)
            if on_gpu:
                _refill_slot(call, output)
            return None
        shape = output.shape
        if output.is_symbolic:
            shape = tuple(sizes.get(size, size) for size in shape)
        if on_gpu:
            size = math.prod(shape) * output.dtype.itemsize
            call.leases[output.index] = BlockLease(call.take_block(size), call.loaded.results)
            call.add(call.leases[output.index].block.address, shape, Residence.DEVICE, size)
            return None
        try:
            array = self.allocate(shape, output.dtype)
        except (MemoryError, ValueError):  # The latter is for a size past 63 bits.
            raise no_memory_for(output.name, shape, output.dtype) from None
        call.add(address_of(array), shape, Residence.HOST)
        return array

    def _graph_for(self, call: _GpuCall) -> GraphWords | None:
        """Chooses a graph, if any. Addresses that keep changing share one, through copies."""
        if not (self.manifest.is_replayable and call.context.has_run):
            return None
        if (graph := call.context.graphs.graph_for(tuple(call.addresses))) is not None:
            return graph
        saved = len(self.manifest.calls) - 1 - call.residences.count(Residence.DEVICE)
        if call.bytes_in_place >= saved * _BYTES_PER_LAUNCH:
            return None
        call.residences = [x and Residence.DEVICE_COPIED for x in call.residences]
        return call.context.graphs.staged

    def _call(self, call: _GpuCall, graph: GraphWords | None) -> None:
        context, queue = call.context, call.context.queue
        self._fill_frame(context.frame, 0, *call.words, *call.residences)
        queue[Queue.STREAM], queue[Queue.FENCES] = call.stream, call.needs_fence
        queue[Queue.GRAPH] = 0 if graph is None else ctypes.addressof(graph)
        captures = graph is not None and not graph[CapturedGraph.EXECUTABLE]
        with capture_lock if captures or call.needs_fence else nullcontext():
            status = self._native_run(context.words, context.frame)
        if status == abi.DEVICE_FAILED:
            raise self._device_error(call)
        if status:
            raise context.failure(self.manifest, status)
        context.has_run = True
        if captures and graph is not None and graph[CapturedGraph.EXECUTABLE] == UNCAPTURABLE:
            error = queue[Queue.CAPTURE_ERROR]
            reason = error_name(started_api(), error) if error else "a library refused"
            warn(
                f"The model's launches could not be captured as a CUDA graph ({reason}), so they "
                "are made one at a time, which is slower."
            )

    def _device_error(self, call: _GpuCall) -> DeviceError:
        detail = call.context.words[Context.DETAILS]
        match error := call.context.queue[Queue.ERROR]:
            case QueueFault.NO_MEMORY:
                call.loaded.results.free_idle()
                return call.loaded.driver.out_of_memory(detail)
            case QueueFault.TOO_MANY_BLOCKS:
                kernel = self.manifest.calls[detail].kernel
                return DeviceError(f"{kernel} needs more blocks than a GPU can launch.")
            case QueueFault.CALLER_CAPTURES:
                return DeviceError(
                    "The stream is being captured, and a model cannot run inside another CUDA "
                    "graph. It makes its own where its shapes are fixed."
                )
        return call.loaded.driver.error(error)

    def _collect(self, call: _GpuCall, results: list[Any], on_gpu: bool) -> None:
        context, loaded = call.context, call.loaded
        run = QueuedRun(
            loaded.driver, context.events, context.queue[Queue.STARTED] - 1, call.stream
        )
        for output, spec in zip(self._outputs, self.manifest.outputs, strict=True):
            if on_gpu and output.index not in self._for_host:
                shape, dtype = tuple(context.frame[output.words][1:]), DTYPES[spec.dtype]
                lease = call.leases.get(output.index) or _take_slot(call, output, shape)
                lease.block.restart_on(call.stream)
                results[output.index] = CudaTensor(lease, shape, dtype, run)
            elif output.slot is not None:
                results[output.index] = context.take_output(context.frame, output.slot, output)


def _take_input(
    on_gpu: dict[str, BorrowedTensor], stream: int, spec: TensorSpec, dtype: Any, value: object
) -> Any:
    if not is_on_device(value):
        return conform(spec, dtype, value)
    tensor = on_gpu[spec.name] = BorrowedTensor(spec.name, value, stream)
    if tensor.dtype.name != spec.dtype:
        raise wrong_type(spec, tensor.dtype.name)
    if not tensor.is_dense:
        raise InputError(
            f"Input {spec.name!r} is on a GPU, and is not dense in row-major order. Make it so, "
            "with torch's `contiguous()` or CuPy's `ascontiguousarray`."
        )
    return tensor


def _add_inputs(call: _GpuCall, inputs: Sequence[Any]) -> None:
    for tensor in inputs:
        if not isinstance(tensor, BorrowedTensor):
            call.add(address_of(tensor), tensor.shape, Residence.HOST)
        elif tensor.address % abi.IN_PLACE_ALIGNMENT:
            call.add(tensor.address, tensor.shape, Residence.DEVICE_COPIED)
        else:
            size = math.prod(tensor.shape) * tensor.dtype.size
            call.add(tensor.address, tensor.shape, Residence.DEVICE, size)


def _refill_slot(call: _GpuCall, output: OutputPlace) -> None:
    """Gives an output's slot a block for its recent sizes, in place of one that a result took."""
    context, position = call.context, Context.SLOTS + 2 * output.device_slot
    if not context.words[position] and (sizes := context.output_sizes[output.device_slot]):
        block = call.take_block(max(sizes) + 1)  # A slot must have a byte to spare.
        block.disown()
        context.words[position : position + 2] = [block.address, block.capacity]


def _take_slot(call: _GpuCall, output: OutputPlace, shape: tuple[int, ...]) -> BlockLease:
    context, slot = call.context, output.device_slot
    context.output_sizes[slot].append(math.prod(shape) * output.dtype.itemsize)
    capacity = context.words[Context.SLOTS + 2 * slot + 1]
    block = ResultBlock(call.loaded.driver, context.take_slot(slot), capacity)
    return BlockLease(block, call.loaded.results)
