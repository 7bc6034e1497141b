"""Models a processor, for default decisions and estimates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.base.target import Target
from tensorkiln.ir.index import Index
from tensorkiln.targets.common.extents import parts

_LIKELY_ROWS = (*range(4, 17), *range(57, 72), *range(250, 265))
_MOST_VECTORS = 4
MOST_TAILS = 8
"""Each size that the last tile of a symbolic extent can have is another copy of the code."""

_FMA_PORTS, _FMA_LATENCY = 2, 4
_LOADS_PER_CYCLE = 1.6
"""There are two ports, but a tile with a load for each multiplication does not keep both busy."""
_HALF_RATE_AVX512 = frozenset({"znver4", "cannonlake", "icelake-client", "tigerlake", "rocketlake"})
"""These start one multiply-add of 64 bytes in a cycle, where others start two."""
_L2_BYTES_PER_CYCLE = 32
MEMORY_BYTES_PER_CYCLE = 8
"""The most that one core reads from beyond its own caches. Weights are assumed to lie there."""
_STREAMED_BYTES_PER_CYCLE = 4
"""What it keeps up beside its arithmetic."""
_SHARED_BYTES_PER_CYCLE = 32
_WORKSTATION_CORES = 16
_BRIEF_CYCLES = 600_000
STRIDED_CYCLES = 3
"""For each element that is gathered or scattered."""
TASK_CYCLES = 8000
"""Less work than this is not worth handing to another thread."""


def even_size(whole: int, most: int, multiple: int = 1) -> int:
    """Returns the size of each of the fewest near-equal parts that are no larger than `most`."""
    units = parts(whole, multiple)
    count = 1 if whole <= most else parts(units, max(most // multiple, 1))
    return parts(units, count) * multiple


def overlapped(computing: float, streaming: float) -> float:
    """Estimates work whose weights are fetched meanwhile. The shorter part is not quite hidden."""
    return max(computing, streaming) + 0.2 * min(computing, streaming)


class Tile(NamedTuple):
    """Describes a block of accumulators: each row is a broadcast, and each column a vector."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Machine:
    """Describes a processor's vectors, registers, caches and cores."""

    vector_bytes: int
    registers: int
    """Without a fused multiply-add, one is kept for the product."""
    l1_bytes: int
    l2_bytes: int
    cores: int
    most_cores: int
    """A package without `-num-cores` may be loaded on a machine with more cores than this one."""
    fma_ports: int = _FMA_PORTS
    task_cycles: int = TASK_CYCLES

    @classmethod
    def of(cls, target: Target) -> Machine:
        cpu = target.cpu
        return cls(
            cpu.vector_bytes,
            cpu.vector_registers - (not cpu.has_fma),
            cpu.l1_bytes,
            cpu.l2_bytes,
            target.cores,
            target.num_cores or max(target.cores, _WORKSTATION_CORES),
            1 if cpu.vector_bytes == 64 and cpu.name in _HALF_RATE_AVX512 else _FMA_PORTS,
        )

    @property
    def is_threaded(self) -> bool:
        return self.most_cores > 1

    @property
    def streaming_rate(self) -> float:
        """Gives the bytes that each core gets from memory in a cycle, while all of them read."""
        return min(_STREAMED_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE / self.cores)

    @property
    def block_bytes(self) -> int:
        """Returns the bytes of second-level cache that an operand may keep as others stream by."""
        return self.l2_bytes * 2 // 5

    @property
    def next_weight_bytes(self) -> int:
        """Gives how much of the next kernels' weights to fetch, as a power of two."""
        return 1 << (self.l2_bytes // 4).bit_length() - 1

    def is_brief(self, cycles: float) -> bool:
        """Says whether so short a kernel, and likely its neighbours, would notice cold weights."""
        return cycles / self.cores < _BRIEF_CYCLES

    def lanes(self, dtype: DType) -> int:
        """Counts the lanes of a vector. Narrow types are worked on 32 bits at a time."""
        return self.vector_bytes // max(dtype.size, 4)

    def step_cycles(self, tile: Tile) -> float:
        """Estimates one step of a tile's reduction, with its vectors in the second-level cache."""
        loads, arriving = (
            tile.rows + tile.vectors,
            tile.vectors * self.vector_bytes / _L2_BYTES_PER_CYCLE,
        )
        multiplying = tile.rows * tile.vectors / self.fma_ports
        bound = max(multiplying, loads / _LOADS_PER_CYCLE, _FMA_LATENCY, arriving)
        return bound + 0.05 * loads + 0.05 * tile.vectors

    def sweep_cycles(self, tile: Tile, rows: int, vectors: int) -> float:
        """Estimates one reduction step for every tile of a matrix, the narrower last ones too."""
        return sum(
            down * across * self.step_cycles(Tile(height, width))
            for down, height in ((rows // tile.rows, tile.rows), (1, rows % tile.rows))
            for across, width in (
                (vectors // tile.vectors, tile.vectors),
                (1, vectors % tile.vectors),
            )
            if height and width
        )

    def best_tile(self, rows: Index, vectors: int, most_rows: int = 14) -> Tile:
        """Returns the best tile or, for unknown rows, the one that loses least over a range."""
        if isinstance(rows, int):
            return _best_tile(self, (max(rows, 1),), vectors, most_rows)
        return _best_tile(self, _LIKELY_ROWS, vectors, min(most_rows, MOST_TAILS))

    def narrower_tiles(self, rows: Index, tile: Tile, most_rows: int = 14) -> list[Tile]:
        """Lists the best tile of each smaller width, whose panels more cores can share."""
        widths = range(tile.vectors - 1, 0, -1)
        return [self.best_tile(rows, width, most_rows) for width in widths]

    def holds(self, tile: Tile) -> bool:
        """Says whether the tile and its operands fit in the registers."""
        return tile.rows * tile.vectors + (tile.vectors if tile.rows > 1 else 1) < self.registers

    def is_balanced(self, tasks: float) -> bool:
        """Says whether so many equal tasks, the last perhaps a fraction, keep every core busy."""
        return tasks >= 0.9 * math.ceil(tasks / self.cores) * self.cores


@lru_cache(maxsize=1024)
def _best_tile(machine: Machine, counts: tuple[int, ...], vectors: int, most_rows: int) -> Tile:
    # With 32 registers LLVM moves loads up, and spills a tile that leaves it no room for that.
    usable = min(machine.registers, 30)
    tiles = [
        Tile(height, width)
        for height in range(1, min(max(counts), most_rows) + 1)
        for width in range(1, min(vectors, _MOST_VECTORS) + 1)
        if height * width + (width if height > 1 else 1) + 1 <= usable
    ]

    def cost(tile: Tile) -> float:
        # A narrow last panel is padded in memory, and leaves the thread that gets it idle early.
        padded = parts(vectors, tile.vectors) * tile.vectors / vectors
        return (1 + padded) * sum(machine.sweep_cycles(tile, n, vectors) / n for n in counts)

    return min(tiles, key=cost)
