"""The model of a processor that default decisions and estimates come from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.base.target import Target
from tensorkiln.ir.index import Index, Shape, product
from tensorkiln.ir.node import substitute, variables_of

_TYPICAL_SIZE = 64

_FMA_PORTS, _LOAD_PORTS, _FMA_LATENCY = 2, 2, 4
MEMORY_BYTES_PER_CYCLE = 8
"""What one core streams from memory. Weights are assumed to come from there."""
STRIDED_CYCLES = 3
"""For each element that is gathered or scattered."""
TASK_CYCLES = 8000
"""Less work than this is not worth handing to another thread."""


def typical(extent: Index) -> int:
    """The extent, with a guess for each symbol. Decisions may rest on it, but never correctness."""
    guessed = substitute(extent, dict.fromkeys(variables_of(extent), _TYPICAL_SIZE))
    assert isinstance(guessed, int)
    return max(guessed, 1)


def conversion_cycles(shape: Shape) -> float:
    """For a kernel that only changes a tensor's layout."""
    return TASK_CYCLES / 4 + typical(product(shape))


def parts(whole: int, size: int) -> int:
    return -(-whole // size)


def even_size(whole: int, most: int, multiple: int = 1) -> int:
    """The size of each of the fewest near-equal parts that are no larger than `most`."""
    units = parts(whole, multiple)
    return parts(units, parts(units, max(most // multiple, 1))) * multiple


class Tile(NamedTuple):
    """A block of accumulators: each row is a broadcast, and each column a vector."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    is_threaded: bool
    """A package without `-num-cores` may be loaded on a machine with more cores than this one."""

    @classmethod
    def of(cls, target: Target) -> Machine:
        cpu = target.cpu
        return cls(
            cpu.vector_bytes,
            cpu.vector_registers,
            cpu.l1_bytes,
            cpu.l2_bytes,
            target.cores,
            target.num_cores != 1,
        )

    def lanes(self, dtype: DType) -> int:
        """Narrow types are worked on 32 bits at a time."""
        return self.vector_bytes // max(dtype.size, 4)

    def step_cycles(self, tile: Tile) -> float:
        """One step of a tile's reduction. The last term is what a second cache level adds."""
        loads = tile.rows + tile.vectors
        bound = max(tile.rows * tile.vectors / _FMA_PORTS, loads / _LOAD_PORTS, _FMA_LATENCY)
        return bound + 0.03 * loads + 0.15 * tile.vectors

    def sweep_cycles(self, tile: Tile, rows: int, vectors: int) -> float:
        """One step of the reduction for every tile of a matrix, the narrower last ones too."""
        return sum(
            down * across * self.step_cycles(Tile(height, width))
            for down, height in ((rows // tile.rows, tile.rows), (1, rows % tile.rows))
            for across, width in (
                (vectors // tile.vectors, tile.vectors),
                (1, vectors % tile.vectors),
            )
            if height and width
        )

    def best_tile(self, rows: int, vectors: int, most_rows: int) -> Tile:
        return _best_tile(self, rows, vectors, most_rows)

    def is_balanced(self, tasks: int) -> bool:
        """Whether this many equal tasks keep every core busy."""
        return tasks >= 0.9 * parts(tasks, self.cores) * self.cores


@lru_cache(maxsize=1024)
def _best_tile(machine: Machine, rows: int, vectors: int, most_rows: int) -> Tile:
    tiles = [
        Tile(height, width)
        for width in range(1, min(vectors, 8) + 1)
        for height in range(1, min(rows, most_rows) + 1)
        if height * width + min(width, height) + 1 <= machine.registers
        and (width <= 4 or height < 4)
    ]
    return min(tiles, key=lambda tile: machine.sweep_cycles(tile, rows, vectors))
