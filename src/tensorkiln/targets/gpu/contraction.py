"""Computes a matrix product or a convolution, with a tile of the result for each block."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import LOCAL
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import innermost_axis
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Footprints, Sizer
from tensorkiln.targets.common.constants import pack_constant
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages, has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but, memory_order
from tensorkiln.targets.gpu import forms, tiles
from tensorkiln.targets.gpu.generic import one_per_thread
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import bind_blocks
from tensorkiln.targets.gpu.tiles import DEPTH, BlockTile, GpuProductSizes, Side, widest_tile

_SIDES = "row", "column"
_MOST_DEPTH_PARTS = 32
_LAUNCH_COST = 400_000
"""In the units of a tile's cost: some 2 microseconds of a processor with 128 lanes."""


class Axes(NamedTuple):
    """Says which axes of a product's result are its batch, its rows and its column."""

    batch: list[int]
    rows: list[int]
    column: int


def _tile_of(decisions: Decisions) -> BlockTile:
    rows, columns = (Side(decisions[f"{x}_threads"], decisions[f"{x}_each"]) for x in _SIDES)
    return BlockTile(rows, columns, decisions["depth"])


def _depth_parts(sizes: GpuProductSizes) -> list[int]:
    """Lists the numbers of blocks that may share each sum.

    A deep product with few results fills the device only if blocks share each sum too.
    """
    if not all(isinstance(x, int) for x in (sizes.batch, sizes.rows, sizes.columns, sizes.depth)):
        return [1]
    slabs = parts(typical(sizes.depth), DEPTH)
    return [n for n in range(1, _MOST_DEPTH_PARTS + 1) if n == 1 or (slabs % n == 0 and slabs > n)]


@lru_cache(maxsize=1024)
def _best(gpu: Gpu, sizes: GpuProductSizes) -> tuple[BlockTile, int]:
    known = {x: typical(x) for x in (sizes.batch, sizes.rows, sizes.columns, sizes.depth)}
    results = known[sizes.batch] * known[sizes.rows] * known[sizes.columns]

    def cost(option: tuple[BlockTile, int]) -> tuple[float, int]:
        tile, count = option
        joining = _LAUNCH_COST + 30 * count * results / gpu.processors if count > 1 else 0
        found = tiles.footprints(gpu, sizes, tile, count, known.__getitem__)["cost"] + joining
        return found, abs(tile.rows.threads - tile.columns.threads)

    return min(((tile, n) for tile in sizes.tiles(gpu) for n in _depth_parts(sizes)), key=cost)


class GpuContraction(Algorithm):
    @abstractmethod
    def axes(self, problem: Problem) -> Axes: ...

    @abstractmethod
    def sizes(self, problem: Problem) -> GpuProductSizes: ...

    def groups(self, problem: Problem) -> int:
        return 1

    def estimate(self, problem: Problem) -> float:
        return 4 * typical(product(problem.anchors[0].results[0].shape))

    def default_decisions(self, problem: Problem) -> Decisions:
        gpu = Gpu.of(problem.target)
        tile, depth_parts = _best(gpu, self.sizes(problem))
        decisions = {"depth": tile.depth, "depth_parts": depth_parts}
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
        return space | {"depth_parts": _depth_parts(sizes)}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        gpu, sizes, tile = Gpu.of(problem.target), self.sizes(problem), _tile_of(decisions)
        if not sizes.fits(gpu, tile):
            return None
        return tiles.footprints(gpu, sizes, tile, decisions["depth_parts"], size)

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        found, tile = ProductStages.behind(expression.anchors[0].results[0]), _tile_of(decisions)
        result, axes, sums = expression.outputs[0], self.axes(problem), found.sums.name
        for operand in (found.rows, found.columns):
            if operand.dtype.is_float and s.is_constant(operand):  # Bytes would grow fourfold.
                pack_constant(s, operand, tiles.depth_major(operand))
        inline_all_but(s, [found.rows.name, found.columns.name])
        x_is_rows = innermost_axis(s.layout(result), result.shape) not in (axes.column, None)
        if decisions["depth_parts"] > 1:
            found, loops = self._split_depth(s, found, decisions["depth_parts"], x_is_rows)
            _join_parts(s, result.name, sums, min(Gpu.of(problem.target).max_threads, 128))
        else:
            loops = self._result_loops(s, result.name, problem)
        *batch, rows, columns = loops
        row_tiles, rows = step.split(s, rows, tile.rows.width)
        column_tiles, columns = step.split(s, columns, tile.columns.width)
        blocks = [*batch, row_tiles, column_tiles]
        arrange(s, s.owner(rows).name, [*blocks, rows, columns])
        bind_blocks(s, blocks)
        tiles.store_tile(s, rows, columns, tile, x_is_rows)
        tiles.accumulate_tile(s, found, column_tiles, tile, x_is_rows, bool(decisions["unroll"]))

    def _result_loops(self, s: Schedule, name: str, problem: Problem) -> list[str]:
        """Returns the result's batch loops, then one over the rows and one over the columns."""
        axes, roots = self.axes(problem), s.nest(name).spatial_roots
        batch, rows = ([roots[axis] for axis in each] for each in (axes.batch, axes.rows))
        column = roots[axes.column]
        if self.groups(problem) > 1:
            group, column = step.split(s, column, typical(self.sizes(problem).columns))
            batch.insert(0, group)
        arrange(s, name, [*batch, *rows, column])
        return [*batch, step.fuse(s, rows), column]

    def _split_depth(
        self, s: Schedule, found: ProductStages, count: int, x_is_rows: bool
    ) -> tuple[ProductStages, list[str]]:
        nest, rank = s.nest(found.sums.name), found.sums.rank
        length = typical(nest.reduce_axes[0].extent) // count
        partial = step.split_reduction(s, nest.reduce_roots[0], length, "outer")
        sums = step.cache_write(s, partial)
        tile_axes = [rank - 2, rank - 1][:: -1 if x_is_rows else 1]
        step.transform_layout(
            s, partial, str(Layout.permuted([rank, *range(rank - 2), *tile_axes]))
        )
        *others, part = s.nest(partial).spatial_roots
        return found._replace(sums=s.tensor(sums)), [part, *others]


def _join_parts(s: Schedule, result: str, sums: str, threads: int) -> None:
    nest = s.nest(result)
    loops = [nest.spatial_roots[axis] for axis in memory_order(s, nest) or [0]]
    arrange(s, result, loops)
    step.compute_at(s, sums, one_per_thread(s, loops, threads))
    step.store_at(s, sums, scope=LOCAL.name)


class GpuGemm(GpuContraction):
    name = "gpu_gemm"

    def applies(self, problem: Problem) -> bool:
        is_product = problem.has_anchors("matmul") or problem.has_anchors("integer_matmul")
        return is_product and has_work(problem)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return forms.with_integers("matmul", partial(forms.matmul_as_product, flatten=True))

    def axes(self, problem: Problem) -> Axes:
        (a, b, *_), rank = problem.anchors[0].operands, problem.anchors[0].results[0].rank
        first = forms.first_row_axis(a.shape, b.shape, flatten=True)
        return Axes(list(range(first)), list(range(first, rank - 1)), rank - 1)

    def sizes(self, problem: Problem) -> GpuProductSizes:
        result, axes = problem.anchors[0].results[0], self.axes(problem)
        batch, rows = (product(result.shape[axis] for axis in each) for each in axes[:2])
        columns, depth = result.shape[-1], problem.anchors[0].operands[0].shape[-1]
        widest = widest_tile(rows), widest_tile(columns)
        return GpuProductSizes(batch, rows, columns, depth, result.dtype.size, widest)


class Conv(GpuContraction):
    name = "gpu_conv"

    def applies(self, problem: Problem) -> bool:
        is_conv = problem.has_anchors("conv") or problem.has_anchors("integer_conv")
        if not is_conv or not has_work(problem):
            return False
        return self.groups(problem) == 1 or isinstance(problem.anchors[0].results[0].shape[1], int)

    def groups(self, problem: Problem) -> int:
        return int(problem.anchors[0].attributes["groups"])

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        expression, image = problem.workload.reference, problem.anchors[0].operands[0]
        operands = zip(expression.inputs, problem.input_layouts, strict=True)
        layout = next((layout for x, layout in operands if x.shape == image.shape), None)
        is_last = layout is not None and innermost_axis(layout, image.shape) == 1
        return forms.with_integers("conv", partial(forms.conv_as_product, channels_last=is_last))

    def axes(self, problem: Problem) -> Axes:
        shape = problem.anchors[0].results[0].shape
        pixels = [0, *range(2, len(shape))]
        first = forms.first_flattened([shape[axis] for axis in pixels])
        return Axes(pixels[:first], pixels[first:], 1)

    def sizes(self, problem: Problem) -> GpuProductSizes:
        result, axes, groups = (
            problem.anchors[0].results[0],
            self.axes(problem),
            self.groups(problem),
        )
        batch, rows = (product(result.shape[axis] for axis in each) for each in axes[:2])
        filters, depth = (
            result.shape[1] // groups,
            product(problem.anchors[0].operands[1].shape[1:]),
        )
        widest = widest_tile(rows), forms.widest_filters(filters, groups)
        return GpuProductSizes(batch * groups, rows, filters, depth, result.dtype.size, widest)
