"""Holds the state of one call at a time on a GPU: the words that `cuda_abi.py` defines."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from contextlib import ExitStack
from typing import Any

from tensorkiln.runtime import abi
from tensorkiln.runtime.devices.cuda.api import Cu
from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda.events import RunEvents
from tensorkiln.runtime.devices.cuda.graphs import GraphCache
from tensorkiln.runtime.devices.cuda_abi import QUEUE_WORDS, Queue
from tensorkiln.runtime.executable import CallContext
from tensorkiln.runtime.manifest import Manifest

_EVENT_FLAGS = {
    Queue.MARKER: Cu.CU_EVENT_DISABLE_TIMING,
    Queue.PACER: Cu.CU_EVENT_DISABLE_TIMING,
    Queue.TIMER_START: Cu.CU_EVENT_DEFAULT,
    Queue.TIMER_END: Cu.CU_EVENT_DEFAULT,
}
_REMEMBERED_SIZES = 16


class CudaCallContext(CallContext):
    def __init__(
        self, driver: CudaDriver, manifest: Manifest, frame_words: int, pool: int, weights: int
    ) -> None:
        super().__init__(manifest.slots, frame_words, pool, weights, QUEUE_WORDS)
        self.queue: Any = ctypes.cast(ctypes.addressof(self.words), ctypes.POINTER(ctypes.c_int64))
        """Takes the negative positions of `Queue`."""
        self.events, self.graphs = RunEvents(driver), GraphCache(driver)
        self.has_run = False
        """A first run allocates, and prepares libraries, which a capture cannot hold."""
        self.output_sizes: dict[int, deque[int]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_SIZES)
        )
        """By the slot, the latest sizes of each output that only a run decides."""
        self._borrowed: deque[tuple[int, object]] = deque()
        self._driver, self._device_slots = driver, manifest.device_slots
        queue = self.queue
        queue[Queue.CUDA_CONTEXT] = driver.context
        queue[Queue.RUN_EVENTS] = ctypes.addressof(self.events.handles)
        with driver.current() as api, ExitStack() as held:
            queue[Queue.OWN_STREAM] = driver.made(api.cuStreamCreate, Cu.CU_STREAM_NON_BLOCKING)
            held.callback(api.cuStreamDestroy_v2, queue[Queue.OWN_STREAM])
            for word, flags in _EVENT_FLAGS.items():
                queue[word] = driver.made(api.cuEventCreate, flags)
                held.callback(api.cuEventDestroy_v2, queue[word])
            queue[Queue.STATUS] = driver.allocate_unfilled(abi.ALIGNMENT)
            held.callback(api.cuMemFree_v2, queue[Queue.STATUS])
            self._held = held.pop_all()

    def keep_for_next_run(self, tensors: object) -> None:
        self._borrowed.append((self.queue[Queue.STARTED], tensors))

    def drop_finished(self) -> None:
        borrowed, finished = self._borrowed, self.queue[Queue.FINISHED]
        while borrowed and borrowed[0][0] < finished:
            borrowed.popleft()

    def close(self) -> None:
        """Frees everything. The GPU must be idle, and its context current."""
        self.free_slots(but=self._device_slots)
        self._borrowed.clear()
        self.graphs.close()
        for address in filter(None, map(self.take_slot, self._device_slots)):
            self._driver.api.cuMemFree_v2(address)
        self._held.close()
