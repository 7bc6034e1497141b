"""Schedules the tile that every product on a GPU is built on.

A block's threads load a slab of each operand into shared memory together, and each then adds its
products to a small tile in registers. Both operands are padded with zeros to whole tiles, in the
expression, so that only their loads and the final stores have tails.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.ir.expr import Expr, guard, in_range
from tensorkiln.ir.index import Index, Shape, product, round_up
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import variables_of
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import contiguous_axis
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.gpu.codegen.statements import VECTOR
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import cooperate
from tensorkiln.targets.gpu.vocabulary import SHARED, SPREAD, THREAD_X, THREAD_Y

DEPTH = 16
"""The depth is padded to a multiple of it."""
_WIDEST = 128
_MOST_THREADS = 256
_MOST_ACCUMULATOR_BYTES = 256
_LATENCY_THREADS = 512
"""What a processor needs in flight to hide its latencies."""
_SHARED_COST, _GLOBAL_COST = 2, 12
"""Of moving an element, in multiply-adds."""


def widest_tile(extent: Index) -> int:
    """Returns the widest tile for this extent, which the width of every other tile divides."""
    if isinstance(extent, int) and (extent % _WIDEST == 0 or extent > 8 * _WIDEST):
        return _WIDEST
    return min(1 << (typical(extent) - 1).bit_length(), _WIDEST // 2)


class Operand(NamedTuple):
    extent: Index
    widest: int
    element: Callable[[Indices, Index, Index], Expr]
    """From a position in the batch, one along `extent` and one along the depth."""
    batch: Shape
    pick: Callable[[Indices], Indices]
    """From a position in the product's batch to one in its own."""

    @property
    def padded(self) -> Index:
        # That the last tile fits is easy to prove of a sum, and hard of two quotients.
        is_fixed = isinstance(self.extent, int)
        return round_up(self.extent, self.widest) if is_fixed else self.extent + self.widest - 1


def padded_product(batch: Shape, rows: Operand, columns: Operand, depth: Index) -> Tensor:
    """Builds the stages of a `ProductStages`. Both operands have the depth as their last axis."""

    def copy(name: str, operand: Operand) -> Tensor:
        def element(i: Indices) -> Expr:
            is_inside = in_range(i[-2], operand.extent) & in_range(i[-1], depth)
            return guard(is_inside, operand.element(i[:-2], i[-2], i[-1]), 0)

        return compute(name, (*operand.batch, operand.padded, round_up(depth, DEPTH)), element)

    left, right = copy("rows", rows), copy("columns", columns)

    def term(i: Indices, k: Indices) -> Expr:
        return left[(*rows.pick(i[:-2]), i[-2], *k)] * right[(*columns.pick(i[:-2]), i[-1], *k)]

    return reduce("sums", (*batch, rows.padded, columns.padded), left.shape[-1:], term)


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

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads

    def shared_bytes(self, element: int) -> int:
        return (self.rows.width + self.columns.width + 2 * VECTOR) * self.depth * element


@dataclass(frozen=True)
class GpuProductSizes:
    batch: Index
    rows: Index
    columns: Index
    depth: Index
    element_bytes: int
    widest: tuple[int, int]
    """The largest tiles of the rows and of the columns."""

    def fits(self, gpu: Gpu, tile: BlockTile) -> bool:
        return (
            tile.rows.width <= self.widest[0]
            and tile.columns.width <= self.widest[1]
            and tile.threads <= min(gpu.max_threads, _MOST_THREADS)
            and tile.rows.each * tile.columns.each * self.element_bytes <= _MOST_ACCUMULATOR_BYTES
            and tile.shared_bytes(self.element_bytes) <= gpu.shared_bytes
        )

    def tiles(self, gpu: Gpu) -> Iterator[BlockTile]:
        sides = [Side(*x) for x in itertools.product(THREAD_COUNTS, TILE_SIZES)]
        tiles = (BlockTile(rows, columns, DEPTH) for rows in sides for columns in sides)
        return (tile for tile in tiles if self.fits(gpu, tile))


THREAD_COUNTS, TILE_SIZES = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8)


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
        "shared": tile.shared_bytes(sizes.element_bytes) / gpu.shared_bytes,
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
    name, (rows, columns) = product.sums.name, _tile_axes(s, product.sums.name)
    nest = s.nest(name)
    step.compute_at(s, name, loop)
    extents = {rows: tile.rows.width, columns: tile.columns.width}
    step.widen(s, name, [extents.get(axis, 1) for axis in range(len(nest.axes))])
    step.store_at(s, name, scope=SPREAD.name)
    slabs, term = step.split(s, nest.reduce_roots[0], tile.depth)
    store_tile(s, nest.spatial_roots[rows], nest.spatial_roots[columns], tile, x_is_rows)
    threads, inner = s.nest(name).loops[-6:-4], s.nest(name).loops[-4:]
    arrange(s, name, [slabs, *threads, term, *inner])
    if unroll:
        step.unroll(s, term)
    counts = [tile.columns.threads, tile.rows.threads][:: -1 if x_is_rows else 1]
    for operand, side in ((product.rows, tile.rows), (product.columns, tile.columns)):
        _stage(s, operand, name, slabs, side.width * tile.depth, counts)


def _tile_axes(s: Schedule, name: str) -> tuple[int, int]:
    last = max(n for n, axis in enumerate(s.nest(name).axes) if axis not in s.nest(name).part_axes)
    return last - 1, last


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
    along_depth = _is_read_along_depth(s, name)
    step.compute_at(s, name, loop)
    step.transform_layout(s, name, str(depth_major(operand)))
    # Writing down a column would otherwise hit one bank.
    padding = [[operand.rank - 2, VECTOR]] if along_depth else []
    step.store_at(s, name, scope=SHARED.name, padding=padding)
    loops = [across, depth] if along_depth else [depth, across]
    arrange(s, name, loops)
    if size >= VECTOR * typical(product(threads)):
        loops[-1], lane = step.split(s, loops[-1], VECTOR)
        step.vectorise(s, lane)
    cooperate(s, loops, *threads)


def _is_read_along_depth(s: Schedule, name: str) -> bool:
    nest = s.nest(name)
    if (axis := contiguous_axis(s, nest)) is not None:
        return axis is nest.axes[-1]
    # A convolution's index is cut into digits, so no axis has one stride.
    fastest = [
        load.operands[s.layout(load.tensor).parts[-1][0]] for load in nest.loads if load.operands
    ]
    return bool(fastest) and not any(nest.axes[-2] in variables_of(index) for index in fastest)
