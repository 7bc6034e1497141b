"""Works out what a tiling takes on the chip, and what it is expected to cost in the cycle model."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.runtime.devices.vta.hardware import DRAM_BYTES_PER_CYCLE, Memory, Vta
from tensorkiln.targets.vta.layers import GemmLayer

_STEP_COST = 20
"""The cycles charged for each step, so that of two equal tilings the shorter stream wins."""


class Tiling(NamedTuple):
    """Holds a tile's sizes in entries, and the number of threads.

    The columns and rows are the last two axes that are not the channels.
    """

    rows: int
    columns: int
    filters: int
    depth: int
    threads: int

    def tile(self, layer: GemmLayer) -> tuple[int, ...]:
        sizes = dict(zip(reversed(layer.free_axes), (self.columns, self.rows), strict=False))
        sizes[layer.channel_axis] = self.filters
        return tuple(sizes.get(axis, 1) for axis in range(len(layer.sizes)))


def choices(layer: GemmLayer, most_threads: int) -> dict[str, list[int]]:
    """Lists each decision's values: for each number of parts, the least size that gives it."""
    *_, rows, columns = 1, *(layer.sizes[axis] for axis in layer.free_axes)
    extents = rows, columns, layer.sizes[layer.channel_axis], layer.depth
    sizes = (sorted({-(-extent // n) for n in range(1, extent + 1)}) for extent in extents)
    return dict(zip(Tiling._fields, (*sizes, list(range(1, most_threads + 1))), strict=True))


def cycles(layer: GemmLayer, hardware: Vta, tiling: Tiling) -> float | None:
    """Estimates the cycles of a layer with this tiling, or returns None if it does not fit."""
    tile = tiling.tile(layer)
    count = math.prod(-(-size // part) for size, part in zip(layer.sizes, tile, strict=True))
    held, threads = layer.entries(tile, tiling.depth), min(tiling.threads, count)
    if any(threads * entries > hardware.entries(memory) for memory, entries in held.items()):
        return None

    def moving(memory: Memory, entries: float) -> float:
        return entries * hardware.entry_bytes(memory) / DRAM_BYTES_PER_CYCLE

    results, steps = math.prod(layer.sizes) / count, layer.depth / tiling.depth
    step = moving(Memory.INP, held[Memory.INP]) + moving(Memory.WGT, held[Memory.WGT])
    store = moving(Memory.OUT, results)
    operands = sum(moving(memory, results) for memory in layer.residuals)
    operands += moving(Memory.ACC, tiling.filters * layer.vectors)
    product, finish = results * layer.depth * layer.taps, results * (1 + layer.alu_steps) + operands
    alone = steps * step + product + finish + store
    # Loads run only one step ahead, so a long epilogue hides no more of them than that.
    hidden = min(finish, step / 2 + store)
    paired = max(
        product + finish, steps * step + store + max(finish - hidden, 0) + min(operands, hidden)
    )
    unpaired = count if threads == 1 else count % 2
    ends = 0 if threads == 1 else step + store * (1 - unpaired)
    overhead = _STEP_COST * count * math.ceil(steps)
    return unpaired * alone + (count - unpaired) * paired + ends + overhead


@lru_cache(maxsize=1024)
def best_tiling(layer: GemmLayer, hardware: Vta, most_threads: int) -> Tiling:
    *outer, depths, threads = choices(layer, most_threads).values()
    costs = {}
    for rows, columns, filters, count in itertools.product(*outer, threads):
        for depth in depths:
            tiling = Tiling(rows, columns, filters, depth, count)
            if (cost := cycles(layer, hardware, tiling)) is None:
                break
            costs[tiling] = cost
    return min(costs, key=lambda tiling: (costs[tiling], -tiling.columns))
