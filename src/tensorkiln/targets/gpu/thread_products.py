"""Computes products of any type, with a tile of sums in each thread."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tensorkiln.graph.operator import Compute
from tensorkiln.ir.index import product
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.quantised import centred
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer
from tensorkiln.targets.common.constants import pack_constant
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.gpu import tiles
from tensorkiln.targets.gpu.contraction import GpuContraction
from tensorkiln.targets.gpu.forms import DEPTH, PLAIN, ProductForm
from tensorkiln.targets.gpu.layers import GpuProductSizes
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.tiles import BlockTile, Side

_SIDES = "row", "column"
_LAUNCH_COST = 400_000
"""In the units of a tile's cost: some 2 microseconds of a processor with 128 lanes."""


def _tile_of(decisions: Decisions) -> BlockTile:
    rows, columns = (Side(decisions[f"{x}_threads"], decisions[f"{x}_each"]) for x in _SIDES)
    return BlockTile(rows, columns, decisions["depth"], decisions["stages"])


@lru_cache(maxsize=1024)
def _best(gpu: Gpu, sizes: GpuProductSizes, element_bytes: int) -> tuple[BlockTile, int]:
    known = {x: typical(x) for x in (sizes.batch, sizes.rows, sizes.columns, sizes.depth)}
    results = known[sizes.batch] * known[sizes.rows] * known[sizes.columns]

    def cost(option: tuple[BlockTile, int]) -> tuple[float, int]:
        tile, count = option
        joining = _LAUNCH_COST + 30 * count * results / gpu.processors if count > 1 else 0
        found = tiles.footprints(gpu, sizes, tile, count, known.__getitem__)["cost"] + joining
        return found, abs(tile.rows.threads - tile.columns.threads)

    offered = tiles.block_tiles(3 if gpu.copies_in_background else 1)
    fitting = [tile for tile in offered if tile.fits(gpu, sizes, element_bytes)]
    return min(((tile, n) for tile in fitting for n in sizes.depth_parts), key=cost)


def _element_bytes(problem: Problem) -> int:
    return problem.anchors[0].results[0].dtype.size


class ThreadProduct(GpuContraction):
    prefix = "gpu"

    def applies(self, problem: Problem) -> bool:
        return self.layer.is_anchor_of(problem)

    def estimate(self, problem: Problem) -> float:
        return 4 * typical(product(problem.anchors[0].results[0].shape))

    def form(self, problem: Problem) -> ProductForm:
        return PLAIN

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        multiply = self.layer.multiply(problem, PLAIN)

        def quantised(
            a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, **attributes: Any
        ) -> Tensor:
            return multiply(centred("left", a, a_zero), centred("right", b, b_zero), **attributes)

        return {self.layer.operator: multiply, f"integer_{self.layer.operator}": quantised}

    def default_decisions(self, problem: Problem) -> Decisions:
        gpu = Gpu.of(problem.target)
        tile, depth_parts = _best(gpu, self.sizes(problem), _element_bytes(problem))
        decisions = {"depth": tile.depth, "depth_parts": depth_parts, "stages": tile.stages}
        for name, side in zip(_SIDES, (tile.rows, tile.columns), strict=True):
            decisions |= {f"{name}_threads": side.threads, f"{name}_each": side.each}
        # OpenCL is compiled at every load, where the longer code costs users more than it saves.
        return decisions | {"unroll": int(gpu.kind == "cuda")}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        sizes = self.sizes(problem)
        space: dict[str, Sequence[int]] = {"depth": (4, 8, DEPTH), "unroll": (0, 1)}
        for name, widest in zip(_SIDES, sizes.widest, strict=True):
            space[f"{name}_threads"] = [n for n in tiles.THREAD_COUNTS if n <= widest]
            space[f"{name}_each"] = [n for n in tiles.TILE_SIZES if n <= widest]
        return space | {"depth_parts": sizes.depth_parts, "stages": (1, 2, 3)}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        gpu, sizes, tile = Gpu.of(problem.target), self.sizes(problem), _tile_of(decisions)
        if not tile.fits(gpu, sizes, _element_bytes(problem)):
            return None
        shared = tile.shared_bytes(_element_bytes(problem)) / gpu.shared_bytes
        found = tiles.footprints(gpu, sizes, tile, decisions["depth_parts"], size)
        return {**found, "shared": shared}

    def tile_shape(self, decisions: Decisions) -> tuple[int, int]:
        tile = _tile_of(decisions)
        return tile.rows.width, tile.columns.width

    def pack(self, s: Schedule, operands: Sequence[Tensor]) -> None:
        for operand in operands:
            if operand.dtype.is_float and s.is_constant(operand):  # Bytes would grow fourfold.
                pack_constant(s, operand, tiles.depth_major(operand))

    def compute_tile(
        self,
        s: Schedule,
        product: ProductStages,
        loops: tuple[str, str, str],
        decisions: Decisions,
        x_is_rows: bool,
    ) -> None:
        (block, rows, columns), tile = loops, _tile_of(decisions)
        tiles.store_tile(s, rows, columns, tile, x_is_rows)
        tiles.accumulate_tile(s, product, block, tile, x_is_rows, bool(decisions["unroll"]))
