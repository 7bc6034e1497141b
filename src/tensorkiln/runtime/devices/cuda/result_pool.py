"""Keeps the memory of results on a GPU for later runs, as allocating and freeing it are slow."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial

from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda_abi import PER_THREAD_STREAM

_LEAST_BYTES = 512
_CLASS_BITS = 4
"""Sizes are rounded up to so many leading bits, which adds under an eighth."""
_IDLE_BYTES = 256 << 20
"""With more than this idle in other sizes, an allocation first frees it."""


class ResultBlock:
    """Owns an allocation, and knows which stream may still be using it."""

    def __init__(self, driver: CudaDriver, address: int, capacity: int) -> None:
        self.address, self.capacity = address, capacity
        self._streams: set[int] = set()
        self._free = driver.release_with(self, partial(driver.free, address))

    def note_use(self, stream: int) -> None:
        self._streams.add(stream)

    def is_ordered_on(self, stream: int) -> bool:
        """Says whether new work on this stream follows every use so far."""
        return not self._streams or (self._streams == {stream} and stream != PER_THREAD_STREAM)

    def restart_on(self, stream: int) -> None:
        """Notes that work on this stream has been put behind every use so far."""
        self._streams = {stream}

    def disown(self) -> None:
        self._free.detach()


class BlockLease:
    """Gives a block back to its pool when no tensor refers to it any longer."""

    def __init__(self, block: ResultBlock, pool: ResultPool) -> None:
        self.block, self._pool = block, weakref.ref(pool)

    def __del__(self) -> None:
        if pool := self._pool():
            pool.give_back(self.block)


class ResultPool:
    """Lends blocks. It takes no lock, as the garbage collector may give one back at any point."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._idle: dict[int, list[ResultBlock]] = {}

    def take(self, size: int, stream: int) -> ResultBlock:
        size = max(size, _LEAST_BYTES)
        capacity = size + -size % _step_at(size)
        idle = self._idle.get(capacity, [])
        while candidates := idle[:]:
            # The lowest address makes runs repeat their pointers, and so find their graphs.
            block = min(candidates, key=lambda x: (not x.is_ordered_on(stream), x.address))
            with suppress(ValueError):  # Another thread was quicker.
                idle.remove(block)
                return block
        if self._idle_bytes() > _IDLE_BYTES + 4 * capacity:
            self.free_idle()
        try:
            address = self._driver.allocate_unfilled(capacity)
        except DeviceError:
            if not self.free_idle():
                raise
            address = self._driver.allocate_unfilled(capacity)
        return ResultBlock(self._driver, address, capacity)

    def give_back(self, block: ResultBlock) -> None:
        size_class = block.capacity - block.capacity % _step_at(block.capacity)
        if size_class >= _LEAST_BYTES:
            self._idle.setdefault(size_class, []).append(block)

    def free_idle(self) -> bool:
        """Frees the blocks that are not lent, and says whether there were any."""
        had_any, self._idle = bool(self._idle_bytes()), {}
        return had_any

    def _idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())


def _step_at(size: int) -> int:
    return 1 << max(size.bit_length() - _CLASS_BITS, 0)
