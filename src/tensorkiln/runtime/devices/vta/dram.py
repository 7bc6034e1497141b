"""Models the simulator's memory, in which a byte outside every allocation does not exist."""

from __future__ import annotations

import bisect

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.driver import POISON

_END = 1 << 32


class Dram:
    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._blocks: dict[int, Array] = {}

    def allocate(self, size: int) -> int | None:
        address = self._alignment
        for start, block in sorted(self._blocks.copy().items()):
            if address + size <= start:
                break
            address = -(-(start + block.size) // self._alignment) * self._alignment
        if address + size > _END:
            return None
        self._blocks[address] = np.full(size, POISON, np.uint8)
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def view(self, address: int, size: int) -> Array:
        blocks = self._blocks.copy()
        starts = sorted(blocks)
        if position := bisect.bisect(starts, address):
            offset = address - starts[position - 1]
            found: Array = blocks[starts[position - 1]][offset : offset + size]
            if found.size == size:
                return found
        raise DeviceError(f"the {size:,} bytes at {address:#x} lie outside every buffer in DRAM")
