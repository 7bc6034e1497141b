"""Schedules a product whose threads each compute a tile of their own.

A block's threads load a slab of each operand into shared memory together, and each then adds its
products to a small tile in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import contiguous_axis
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.gpu.codegen.dialects import VECTOR
from tensorkiln.targets.gpu.forms import DEPTH
from tensorkiln.targets.gpu.layers import GpuProductSizes
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import cooperate
from tensorkiln.targets.gpu.vocabulary import PIPELINES, SHARED, SPREAD, THREAD_X, THREAD_Y

THREAD_COUNTS, TILE_SIZES = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8)
_MOST_THREADS = 256
_MOST_ACCUMULATOR_BYTES = 256
_LATENCY_THREADS = 512
"""What a processor needs in flight to hide its latencies."""
_SHARED_COST, _GLOBAL_COST = 2, 12
"""Of moving an element, in multiply-adds."""


class Side(NamedTuple):
    threads: int
    each: int

    @property
    def width(self) -> int:
        return self.threads * self.each


@dataclass(frozen=True)
class BlockTile:
    rows: Side
    columns: Side
    depth: int
    stages: int = 1
    """How many slabs of each operand are in shared memory at once."""

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads

    def shared_bytes(self, element: int) -> int:
        return (
            (self.rows.width + self.columns.width + 2 * VECTOR) * self.depth * element * self.stages
        )

    def fits(self, gpu: Gpu, sizes: GpuProductSizes, element_bytes: int) -> bool:
        return (
            self.rows.width <= sizes.widest[0]
            and self.columns.width <= sizes.widest[1]
            and self.threads <= min(gpu.max_threads, _MOST_THREADS)
            and self.rows.each * self.columns.each * element_bytes <= _MOST_ACCUMULATOR_BYTES
            and self.shared_bytes(element_bytes) <= gpu.shared_bytes
        )


def block_tiles(stages: int) -> Iterator[BlockTile]:
    sides = [Side(*x) for x in itertools.product(THREAD_COUNTS, TILE_SIZES)]
    return (BlockTile(rows, columns, DEPTH, stages) for rows in sides for columns in sides)


def footprints(
    gpu: Gpu,
    sizes: GpuProductSizes,
    tile: BlockTile,
    depth_parts: int,
    size: Callable[[Index], int] = typical,
) -> Mapping[str, float]:
    """Returns a tile's footprints.

    Among them is `cost`: the time of the busiest processor, in multiply-adds of one lane.
    """
    rows, columns = tile.rows, tile.columns
    blocks = size(sizes.batch) * depth_parts
    blocks *= parts(size(sizes.rows), rows.width) * parts(size(sizes.columns), columns.width)
    steps = parts(size(sizes.depth), tile.depth * depth_parts) * tile.depth
    sums = rows.each * columns.each
    reads = parts(rows.each, VECTOR) + parts(columns.each, VECTOR)
    loads = (rows.width + columns.width) / tile.threads
    resident = parts(blocks, gpu.processors) * max(tile.threads, 32)
    step_cost = sums + _SHARED_COST * reads + _GLOBAL_COST * loads
    cost = (steps * step_cost + _GLOBAL_COST * sums) * max(resident, _LATENCY_THREADS)
    return {
        "cost": cost,
        "blocks": blocks / gpu.processors,
        "threads": tile.threads,
        "sums": sums,
        "loads": loads / sums,
    }


def store_tile(s: Schedule, rows: str, columns: str, tile: BlockTile, x_is_rows: bool) -> None:
    """Makes a stage's loops over one tile the innermost, and gives each thread its part.

    A thread has runs of up to one vector, and neighbouring threads have neighbouring runs.
    """
    name, sides = s.owner(rows).name, [(rows, tile.rows), (columns, tile.columns)]
    threads, inner = list[str](), list[str]()
    for loop, side in reversed(sides) if x_is_rows else sides:
        runs, run = step.split(s, loop, min(side.each, VECTOR))
        runs, thread = step.split(s, runs, side.threads)
        threads.append(thread)
        inner += runs, run
    arrange(s, name, [*threads, *inner])
    for loop, kind in zip(threads, (THREAD_Y, THREAD_X), strict=True):
        step.annotate(s, loop, kind.name)
    for loop in inner:
        step.unroll(s, loop)


def accumulate_tile(
    s: Schedule, product: ProductStages, loop: str, tile: BlockTile, x_is_rows: bool, unroll: bool
) -> None:
    """Computes the sums for the tile that `store_tile` stores, in an iteration of `loop`."""
    name = product.sums.name
    rows, columns = spread_tile(s, name, loop, tile.rows.width, tile.columns.width)
    slabs, term = step.split(s, s.nest(name).reduce_roots[0], tile.depth)
    store_tile(s, rows, columns, tile, x_is_rows)
    threads, inner = s.nest(name).loops[-6:-4], s.nest(name).loops[-4:]
    arrange(s, name, [slabs, *threads, term, *inner])
    if unroll:
        step.unroll(s, term)
    if tile.stages > 1:
        step.annotate(s, slabs, PIPELINES[tile.stages].name)
    counts = [tile.columns.threads, tile.rows.threads][:: -1 if x_is_rows else 1]
    for operand, side in ((product.rows, tile.rows), (product.columns, tile.columns)):
        _stage(s, operand, name, slabs, side.width * tile.depth, counts)


def spread_tile(s: Schedule, name: str, loop: str, rows: int, columns: int) -> tuple[str, str]:
    """Computes a whole tile of a stage at `loop`, in registers. Returns the tile's two loops."""
    nest = s.nest(name)
    last = max(n for n, axis in enumerate(nest.axes) if axis not in nest.part_axes)
    step.compute_at(s, name, loop)
    extents = {last - 1: rows, last: columns}
    step.widen(s, name, [extents.get(axis, 1) for axis in range(len(nest.axes))])
    step.store_at(s, name, scope=SPREAD.name)
    return nest.spatial_roots[last - 1], nest.spatial_roots[last]


def depth_major(operand: Tensor) -> Layout:
    last = operand.rank - 1
    return Layout.permuted([*range(last - 1), last, last - 1])


def _stage(
    s: Schedule, operand: Tensor, reader: str, loop: str, size: int, threads: Sequence[int]
) -> None:
    """Has a block's threads copy a slab of an operand into shared memory.

    Threads read along whichever axis is adjacent in the source, in vectors if all stay busy.
    """
    name = operand.name if operand.name in s.nests else step.cache_read(s, operand.name, [reader])
    nest = s.nest(name)
    *_, across, depth = nest.spatial_roots
    along_depth = is_read_along_depth(s, name)
    step.compute_at(s, name, loop)
    step.transform_layout(s, name, str(depth_major(operand)))
    # Writing down a column would otherwise hit one bank.
    padding = [[operand.rank - 2, VECTOR]] if along_depth else []
    step.store_at(s, name, scope=SHARED.name, padding=padding)
    loops = [across, depth] if along_depth else [depth, across]
    arrange(s, name, loops)
    # A copy in the background cannot spread a vector down a column, but can take single elements.
    is_spread = along_depth and s.owner(loop).kind(loop) in PIPELINES.values()
    if size >= VECTOR * typical(product(threads)) and not is_spread:
        loops[-1], lane = step.split(s, loops[-1], VECTOR)
        step.vectorise(s, lane)
    cooperate(s, loops, *threads)


def is_read_along_depth(s: Schedule, name: str) -> bool:
    nest = s.nest(name)
    if (axis := contiguous_axis(s, nest)) is not None:
        return axis is nest.axes[-1]
    # A convolution's index is cut into digits, so no axis has one stride.
    fastest = [
        load.operands[s.layout(load.tensor).parts[-1][0]] for load in nest.loads if load.operands
    ]
    return bool(fastest) and not any(nest.axes[-2] in variables_of(index) for index in fastest)
