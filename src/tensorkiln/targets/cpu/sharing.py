"""Estimates how long cores take to share a kernel's tasks, and picks the split that ends first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tensorkiln.ir.index import Index
from tensorkiln.targets.common.extents import parts
from tensorkiln.targets.cpu.machine import MEMORY_BYTES_PER_CYCLE, Machine, Tile, overlapped

T = TypeVar("T")

BARRIER_CYCLES = 2400
"""Starting and finishing a loop takes so long for each doubling of its threads."""
_STRAGGLING = 0.15
"""Cores differ in speed, so the last task ends later by about this much of its length."""
_USUAL_BONUS = 0.97
"""The usual split was chosen for the caches, which these estimates hardly see."""
_ELSEWHERE = 0.1
"""How much a larger machine that may load the package counts, against this one."""
_NARROWING = 1.08
"""A tile of half the width reads the rows twice as often, from beyond the first-level cache."""
_LIKELY_SIZES = (40, 128, 300)


def finish_cycles(tasks: int, largest: float, total: float, cores: int) -> float:
    """Estimates when the last of these tasks ends. Idle threads take over others' small tasks."""
    waves = parts(tasks, cores)
    busy = waves * largest if waves <= 2 else min(waves * largest, total / cores + largest / 2)
    busy += _STRAGGLING * largest
    return busy + BARRIER_CYCLES * math.log2(min(tasks, cores))


def fastest(machine: Machine, options: Sequence[T], cycles: Callable[[T, int], float]) -> T:
    """Picks an option by its cycles on a count of cores. The first is the usual one."""
    scores = [0.0] * len(options)
    for cores, weight in {machine.most_cores: _ELSEWHERE, machine.cores: 1}.items():
        each = [cycles(option, cores) for option in options]
        least = max(min(each), 1)
        scores = [score + weight * own / least for score, own in zip(scores, each, strict=True)]
    scores[0] *= _USUAL_BONUS
    return options[scores.index(min(scores))]


def likely_extents(extent: Index) -> Sequence[int]:
    """Lists the sizes to plan tasks for. An open one that is far larger balances by itself."""
    return (max(extent, 1),) if isinstance(extent, int) else _LIKELY_SIZES


def smaller_blocks(tiles: int, most: int, cores: int) -> list[int]:
    """Lists the blocks of at most `most` tiles that cut `tiles` into near-equal parts."""
    fewest = parts(tiles, most)
    return sorted({parts(tiles, count) for count in range(fewest, fewest + 2 * cores)})[::-1]


class ProductSplit(NamedTuple):
    """Cuts a product into blocks of rows, and those into panels unless a task has them all."""

    tile: Tile
    block_tiles: int
    by_panels: bool


@dataclass(frozen=True)
class ProductWork:
    """Describes a product by what its tasks compute and fetch."""

    machine: Machine
    batch: int
    rows: Sequence[int]
    """The counts that are planned for."""
    vectors: int
    steps: float
    """Those of a tile's reduction."""
    row_bytes: float
    vector_bytes: float
    """What a vector of columns takes of the weights."""
    decoding: float = 0
    """The cycles that each task spends on a vector's stored weights, for each step."""

    def cycles(self, split: ProductSplit, cores: int) -> float:
        """Estimates the time on so many cores, with each count of rows weighing the same."""
        total = sum(self._cycles(split, rows, cores) / rows for rows in self.rows)
        return total * self.rows[len(self.rows) // 2] / len(self.rows)

    def _cycles(self, split: ProductSplit, rows: int, cores: int) -> float:
        machine, tile = self.machine, split.tile
        block, panels = min(split.block_tiles * tile.rows, rows), parts(self.vectors, tile.vectors)
        strips, width = (panels, tile.vectors) if split.by_panels else (1, self.vectors)
        tasks = self.batch * parts(rows, block) * strips
        decoding = self.decoding * width
        largest = (machine.sweep_cycles(tile, block, width) + decoding) * self.steps
        sweeping = self.batch * machine.sweep_cycles(tile, rows, self.vectors)
        total = (sweeping + tasks * decoding) * self.steps
        computing = finish_cycles(tasks, largest, total, cores)

        # A thread's tasks are neighbours, so it keeps their rows, and weights that fit its cache.
        own = max(tasks / cores, 1)
        weights, whole = own * width * self.vector_bytes, self.vectors * self.vector_bytes
        weights = min(weights, whole) if whole <= machine.block_bytes else weights
        streaming = weights / MEMORY_BYTES_PER_CYCLE
        fetching = max(self.batch * rows / cores, block) * self.row_bytes / MEMORY_BYTES_PER_CYCLE
        return overlapped(computing, streaming) + 0.5 * fetching

    def splits(self, usual: ProductSplit, narrower: Sequence[Tile]) -> list[ProductSplit]:
        """Lists the usual split, and then those with smaller blocks or these narrower tiles."""
        return list(dict.fromkeys([usual, *self._others(usual, narrower)]))

    def _others(self, usual: ProductSplit, narrower: Sequence[Tile]) -> Iterator[ProductSplit]:
        most_rows = usual.block_tiles * usual.tile.rows
        for tile in (usual.tile, *narrower):
            tiles, most = parts(max(self.rows), tile.rows), parts(most_rows, tile.rows)
            for block in smaller_blocks(tiles, most, self.machine.most_cores):
                yield from (ProductSplit(tile, block, each) for each in (False, True))

    def best(self, usual: ProductSplit, narrower: Sequence[Tile]) -> ProductSplit:
        if self.machine.most_cores == 1:
            return usual

        def cycles(split: ProductSplit, cores: int) -> float:
            halvings = math.log2(usual.tile.vectors / split.tile.vectors)
            return self.cycles(split, cores) * math.pow(_NARROWING, halvings)

        return fastest(self.machine, self.splits(usual, narrower), cycles)
