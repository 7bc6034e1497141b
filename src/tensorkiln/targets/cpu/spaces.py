"""Provides the pieces that the algorithms' search spaces and footprints are made of."""

from __future__ import annotations

import math

from tensorkiln.ir.index import Index
from tensorkiln.targets.common.algorithm import Sizer
from tensorkiln.targets.common.extents import parts
from tensorkiln.targets.cpu.machine import MOST_TAILS, Machine, Tile

_MOST_UNROLLED_STEPS = 160
"""Of multiply-adds in an inner loop. More only take longer to compile."""


def tile_heights(machine: Machine, rows: Index, size: Sizer) -> range:
    most = machine.registers - 4 if isinstance(rows, int) else MOST_TAILS
    return range(1, max(min(size(rows), most), 1) + 1)


def tile_widths(vectors: int) -> range:
    return range(1, min(max(vectors, 1), 6) + 1)


def unrollings(extent: Index) -> list[int]:
    if not isinstance(extent, int):
        return [1, 2, 4]
    return [copies for copies in (1, 2, 3, 4, 7, 8) if extent % copies == 0]


def block_sizes(count: int) -> list[int]:
    """Lists block sizes that cut `count` into near-equal parts, a few for each doubling."""
    pieces = (round(1.3**power) for power in range(int(math.log(max(count, 1), 1.3)) + 2))
    return sorted({parts(max(count, 1), piece) for piece in (*range(1, 9), *pieces)})


def is_worth_trying(machine: Machine, tile: Tile, unroll: int) -> bool:
    return machine.holds(tile) and tile.rows * tile.vectors * unroll <= _MOST_UNROLLED_STEPS


def tile_footprints(
    machine: Machine, tile: Tile, unroll: int, rows: int, vectors: int, prefix: str = ""
) -> dict[str, float]:
    """Returns the footprints of a tile that sweeps a matrix of so many rows and vectors."""
    area = tile.rows * tile.vectors
    found = {
        "registers": (area + tile.vectors + 1) / machine.registers,
        "loads": (tile.rows + tile.vectors) / area,
        "cycles": machine.sweep_cycles(tile, rows, vectors) / (rows * vectors),
        "unrolled": area * unroll,
        "last_rows": (rows % tile.rows or tile.rows) / tile.rows,
        "panel_fill": vectors / (parts(vectors, tile.vectors) * tile.vectors),
    }
    return {prefix + name: value for name, value in found.items()}


def task_footprints(machine: Machine, tasks: int, fill: float = 1) -> dict[str, float]:
    """Returns the footprints of so many tasks. `fill` is their mean work over the largest."""
    busy = tasks * fill / (parts(tasks, machine.cores) * machine.cores)
    return {"tasks": tasks / machine.cores, "balance": busy}
