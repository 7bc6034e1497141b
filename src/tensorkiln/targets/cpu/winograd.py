"""Fuses Winograd convolution: a block of tiles is transformed, multiplied and finished in cache.

Transformed filters are up to four times as many as the weights. They are stored only where enough
tiles use each. The compact form, like any with narrow weights, transforms them on each run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index, Shape, ceil_div, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor, compute
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Footprints, Sizer
from tensorkiln.targets.common.constants import is_encoded, pack_constant, stored_size
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import can_flatten, has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.channels import scatter_cycles, stage_channels_last
from tensorkiln.targets.cpu.images import likely_sizes, planned_size
from tensorkiln.targets.cpu.machine import Machine, Tile, even_size, overlapped
from tensorkiln.targets.cpu.sharing import BARRIER_CYCLES, ProductSplit, ProductWork
from tensorkiln.targets.cpu.tiles import accumulate_tile, reduction_unroll, store_tile
from tensorkiln.targets.cpu.winograd_transforms import point_products, winograd_conv

_LEAST_STREAMING_TILES = 30
_LEAST_DEPTH_BLOCK = 32
_TRANSFORM_CYCLES = 4
"""For each vector that is transformed, with its trip through the second-level cache."""
_FILTER_CYCLES = 8
"""For each vector of filters that a run transforms."""
_REREADING = 0.6
"""Each further block of tiles reads the filters again, at this share of the first's cost."""
_GROWTH_CYCLES = 0.03
"""What a run must gain for each byte by which stored filters enlarge the package."""
_USUAL_IDLING = 1.25
"""A direct convolution, whose tasks can be as small as a tile, loses about this much to sharing."""
_MOST_FILTER_PASSES = 2
"""With more blocks of tiles than this, a run transforms the filters once for all of them."""


class PointLoops(NamedTuple):
    """Names the loops around the register tiles that multiply, outermost first."""

    task: str
    panel: str
    row_of_points: str
    point: str
    tiles: str


class _PointWork(ProductWork):
    """Describes the products at all points. Tasks that share rows wait for their transform."""

    def cycles(self, split: ProductSplit, cores: int) -> float:
        waiting = BARRIER_CYCLES * math.log2(cores) if split.by_panels else 0
        return super().cycles(split, cores) + waiting


class Winograd(Algorithm):
    def __init__(self, tile: int, is_compact: bool = False) -> None:
        self.name = f"winograd{tile}_compact" if is_compact else f"winograd{tile}"
        self._tile, self._points, self._is_compact = tile, (tile + 2) ** 2, is_compact

    def applies(self, problem: Problem) -> bool:
        if not problem.has_anchors("conv") or not has_work(problem):
            return False
        (conv,) = problem.anchors
        w, attributes = conv.operands[1], conv.attributes
        is_narrow = is_encoded(problem.workload, w)
        return (
            problem.target.to_json().get("winograd", 1) == 1
            and (not self._is_compact if is_narrow else w in problem.workload.reference.constants)
            and w.dtype is FLOAT32
            and w.shape[2:] == (3, 3)
            and can_flatten(self._grid(problem))
            and (attributes["groups"], *attributes["strides"], *attributes["dilations"]) == (1,) * 5
        )

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(4)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        def conv(x: Tensor, w: Tensor, **attributes: Any) -> Tensor:
            image = compute("image", x.shape, lambda i: x[i])
            return winograd_conv(
                image,
                w,
                tile=self._tile,
                on_each_run=self._decodes(problem),
                multiply=self._multiply,
                **attributes,
            )

        return {"conv": conv}

    def _multiply(self, spread: Tensor, filters: Tensor) -> Tensor:
        return point_products(spread, filters)

    def _decodes(self, problem: Problem) -> bool:
        return self._is_compact or is_encoded(problem.workload, problem.anchors[0].operands[1])

    def _machine(self, problem: Problem) -> Machine:
        return Machine.of(problem.target)

    def _steps(self, problem: Problem) -> float:
        """Counts the steps of a tile's reduction at one point."""
        return self._sizes(problem)[1]

    def _weight_cycles(self, machine: Machine) -> float:
        """Estimates the time to bring one transformed weight from memory."""
        return FLOAT32.size / machine.streaming_rate

    def _inner_steps(self, problem: Problem) -> int:
        """Returns the extent of the innermost loop of a tile's reduction."""
        return self._sizes(problem)[1]

    def _grid(self, problem: Problem) -> Shape:
        images, _, *pixels = problem.anchors[0].results[0].shape
        return (images, *(ceil_div(extent, self._tile) for extent in pixels))

    def _sizes(self, problem: Problem) -> tuple[Index, int, int]:
        """Counts the tiles, the input channels and the output channels."""
        filters, channels, _, _ = problem.anchors[0].operands[1].shape
        return product(self._grid(problem)), typical(channels), typical(filters)

    def _planned_tiles(self, problem: Problem) -> int:
        return planned_size(self._sizes(problem)[0], problem.anchors[0].results[0].shape)

    def estimate(self, problem: Problem) -> float:
        machine, d = Machine.of(problem.target), self.default_decisions(problem)
        tiles, (_, channels, filters) = self._planned_tiles(problem), self._sizes(problem)
        inward, outward = (parts(n, machine.lanes(FLOAT32)) for n in (channels, filters))
        tile = Tile(d["tile_rows"], d["tile_vectors"])
        multiplying = machine.sweep_cycles(tile, tiles, outward) * (self._steps(problem) + 4)
        streaming = channels * filters * self._weight_cycles(machine)
        blocks = parts(tiles, d["block_tiles"] * tile.rows)
        if self._points * channels * filters * self.operand_type(problem).size > machine.l2_bytes:
            streaming *= 1 + _REREADING * (blocks - 1)
        transforming = tiles * (inward + outward) * _TRANSFORM_CYCLES
        if self._decodes(problem):
            size = stored_size(problem.workload, problem.anchors[0].operands[1])
            streaming *= 1 if d["share_filters"] else size / FLOAT32.size * 9 / self._points
            passes = 1 if d["share_filters"] else blocks
            transforming += passes * channels * outward * _FILTER_CYCLES
        point = overlapped(multiplying, streaming) + transforming
        split = ProductSplit(tile, d["block_tiles"], bool(d["share_input"]))
        work = self._work(problem)
        idling = max(machine.cores * work.cycles(split, machine.cores) / work.cycles(split, 1), 1)
        cycles = self._points * point * max(idling / _USUAL_IDLING, 1)
        return cycles + _GROWTH_CYCLES * self._growth(problem) + scatter_cycles(problem, 1)

    def _growth(self, problem: Problem) -> int:
        """Counts the bytes that the stored filters take, beyond those of plain weights."""
        _, channels, filters = self._sizes(problem)
        extra = 0 if self._decodes(problem) else self._points - 9
        return extra * channels * filters * self.operand_type(problem).size

    def _work(self, problem: Problem) -> _PointWork:
        machine, element = self._machine(problem), self.operand_type(problem).size
        (tiles, channels, filters), lanes = self._sizes(problem), machine.lanes(FLOAT32)
        return _PointWork(
            machine,
            batch=1,
            rows=likely_sizes(tiles, problem.anchors[0].results[0].shape),
            vectors=parts(filters, lanes),
            steps=self._points * (self._steps(problem) + 4),
            row_bytes=self._points * channels * element,
            vector_bytes=self._points * channels * lanes * element,
        )

    def default_decisions(self, problem: Problem) -> Decisions:
        machine, element = self._machine(problem), self.operand_type(problem).size
        tiles, channels, filters = self._sizes(problem)
        count, lanes = self._planned_tiles(problem), machine.lanes(FLOAT32)
        is_fixed = isinstance(tiles, int)
        # Few tiles wait on memory, and narrow panels then keep the threads streaming evenly.
        vectors = parts(filters, lanes)
        tile = machine.best_tile(
            tiles, min(vectors, 2) if count < _LEAST_STREAMING_TILES else vectors
        )
        tile_bytes = self._points * (channels * element + tile.vectors * lanes * FLOAT32.size)
        block = max(machine.block_bytes // tile_bytes, 2 * tile.rows)
        is_resident = self._points * channels * filters * element <= machine.l2_bytes * 3 // 5
        if not is_resident:  # Each block streams all the weights, so there should be few blocks.
            block = max(2 * block, _LEAST_STREAMING_TILES)
        # With few tiles and many weights, threads share the tiles and divide the weights.
        is_few = count < machine.cores * block * (1 if is_resident else 2)
        is_shared = is_few and parts(filters, tile.vectors * lanes) >= machine.cores
        if is_fixed:
            block = even_size(count, 2 * block if is_shared else block, tile.rows)
        usual = ProductSplit(tile, max(block // tile.rows, 1), is_shared)
        narrower = machine.narrower_tiles(tiles, tile)
        tile, block_tiles, is_shared = self._work(problem).best(usual, narrower)
        block = block_tiles * tile.rows
        decisions = {
            "tile_rows": tile.rows,
            "tile_vectors": tile.vectors,
            "block_tiles": block_tiles,
            "share_input": int(is_shared),
            "prefetch": 2,
            "unroll": reduction_unroll(self._inner_steps(problem), tile),
        }
        stored = self._points * channels * filters * element
        is_brief = machine.is_brief(count * stored / machine.vector_bytes / 2)
        decisions["prefetch_next"] = int(is_brief and stored <= machine.block_bytes)
        if self._decodes(problem):
            decisions["share_filters"] = int(parts(count, block) > _MOST_FILTER_PASSES)
            # The filters of a row of points go to the products through the first-level cache.
            row_bytes = (self._tile + 2) * tile.vectors * machine.vector_bytes
            most = max(machine.l1_bytes // row_bytes, _LEAST_DEPTH_BLOCK)
            is_whole = decisions["share_filters"] or channels <= 2 * most
            decisions["depth_block"] = 0 if is_whole else even_size(channels, most, lanes)
        return decisions

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, (tiles, channels, filters) = self._machine(problem), self._sizes(problem)
        depths = (0, *(n for n in (32, 64, 128) if n < channels))
        return {
            "tile_rows": spaces.tile_heights(machine, tiles, size),
            "tile_vectors": spaces.tile_widths(parts(filters, machine.lanes(FLOAT32))),
            "block_tiles": spaces.block_sizes(min(parts(size(tiles), 4), 32)),
            "share_input": (0, 1),
            **({"share_filters": (0, 1), "depth_block": depths} if self._decodes(problem) else {}),
            "prefetch": (0, 1, 2, 3),
            "unroll": spaces.unrollings(self._inner_steps(problem)),
        }

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        machine, (tiles, channels, filters) = self._machine(problem), self._sizes(problem)
        tile, count = Tile(decisions["tile_rows"], decisions["tile_vectors"]), size(tiles)
        lanes, block = machine.lanes(FLOAT32), decisions["block_tiles"] * tile.rows
        if block >= 2 * count + tile.rows or not spaces.is_worth_trying(
            machine, tile, decisions["unroll"]
        ):
            return None
        vectors, blocks, block = parts(filters, lanes), parts(count, block), min(block, count)
        tasks = blocks * (parts(vectors, tile.vectors) if decisions["share_input"] else 1)
        width, point_bytes = tile.vectors * lanes, self._points * self.operand_type(problem).size
        return {
            **spaces.tile_footprints(machine, tile, decisions["unroll"], block, vectors),
            **spaces.task_footprints(machine, tasks, count / (blocks * block)),
            "panel_l1": channels * width * FLOAT32.size / machine.l1_bytes,
            "block_l2": block * (channels + width) * point_bytes / machine.l2_bytes,
            "weights_l2": channels * filters * point_bytes / machine.l2_bytes,
            "weight_passes": blocks,
            "panel_uses": block / tile.rows,
            "depth": channels,
        }

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = Machine.of(problem.target)
        lanes = machine.lanes(FLOAT32)
        width = decisions["tile_vectors"] * lanes
        filter_panels = Layout.permuted((2, 0, 1, 3)).blocked(2, width)
        if self._decodes(problem):
            packed = pack_constant(
                s, s.tensor("taps"), Layout.permuted((2, 3, 0, 1)).blocked(2, width)
            )
        else:
            packed = pack_constant(s, s.tensor("filters"), filter_panels)
        sums, products, stretch = "sums", "products", None
        if block := decisions.get("depth_block"):
            (stretch,) = s.nest(sums).reduce_roots
            sums, products = step.split_reduction(s, stretch, block, keep="outer"), sums
        inline_all_but(s, ["filters", "image", "half_spread", "spread", products, "half_tiles"])
        stage_channels_last(s, machine, "image", lanes)

        task, panel, points, point, tiles = self._tile_result(
            s, expression, machine, decisions, products
        )
        depth = accumulate_tile(s, sums, tiles, lanes, decisions["unroll"])
        if not self._decodes(problem):
            if decisions["prefetch"]:
                step.prefetch(s, "filters", over=point, at=depth, distance=decisions["prefetch"])
        elif decisions["share_filters"]:
            _transform_filters(s, machine, filter_panels, None)
        else:
            _transform_filters(s, machine, filter_panels, points)
            for buffer in packed if decisions["prefetch"] else ():
                step.prefetch(s, buffer, over=stretch or panel, at=depth)

        if packed and decisions["prefetch_next"]:
            step.prefetch_beyond(s, packed[-1], task, depth, machine.next_weight_bytes)

        if not decisions["share_input"]:
            step.compute_at(s, "spread", task)
        step.store_at(s, "spread", padding=[[1, lanes], [2, lanes]])
        tiles = transform_input(s, lanes)
        if decisions["share_input"] and machine.is_threaded:
            step.parallel(s, tiles)

    def _tile_result(
        self,
        s: Schedule,
        expression: Expression,
        machine: Machine,
        decisions: Decisions,
        products: str = "products",
    ) -> PointLoops:
        """Schedules the result, its transform, and the products at each point that it reads."""
        lanes = machine.lanes(FLOAT32)
        width = decisions["tile_vectors"] * lanes
        result = expression.outputs[0].name
        batch, channels, height, breadth = s.nest(result).loops
        (down, y), (across, x) = (step.split(s, loop, self._tile) for loop in (height, breadth))
        panel, column = step.split(s, channels, width, "peel")
        vector, lane = step.split(s, column, lanes)
        arrange(s, result, [down, across, panel, vector, y, x, lane])
        block_size = decisions["block_tiles"] * decisions["tile_rows"]
        block, tile = step.split(s, step.fuse(s, [batch, down, across]), block_size)
        arrange(s, result, [block, panel, tile, vector, y, x, lane])
        if decisions["share_input"]:
            task = panel = step.fuse(s, [block, panel])
        else:
            task = block
        if machine.is_threaded:
            step.parallel(s, task)
        _finish_in_registers(s, [y, x, lane], "half_tiles", vector, lanes)

        step.compute_at(s, products, panel)
        step.transform_layout(s, products, str(Layout.permuted((2, 0, 1, 3)).blocked(3, width)))
        step.store_at(s, products, padding=[[0, lanes]])
        points, point, tiles, columns = s.nest(products).spatial_roots
        arrange(s, products, [points, point, tiles, columns])
        tiles, row = step.split(s, tiles, decisions["tile_rows"], "peel")
        store_tile(s, row, columns, lanes)
        return PointLoops(task, panel, points, point, tiles)


def _transform_filters(s: Schedule, machine: Machine, panels: Layout, at: str | None) -> None:
    """Transforms the filters for the row of points that an iteration of `at` needs, or else all."""
    lanes, (_, width) = machine.lanes(FLOAT32), panels.parts[-1]
    y, x, columns, channels = s.nest("filters").loops
    if at:
        step.compute_at(s, "filters", at)
        outer = [y]
    else:
        panel, columns = step.split(s, columns, width, "peel")
        outer = [panel, y]
    step.transform_layout(s, "filters", str(panels))
    if at:  # The points of a row are written together, and would share one set of the cache.
        step.store_at(s, "filters", padding=[[2, width]])
    arrange(s, "filters", [*outer, channels, x, columns])
    if not at and machine.is_threaded:
        step.parallel(s, step.fuse(s, outer))
    vector, lane = step.split(s, columns, lanes)
    arrange(s, "filters", [vector, x, lane])
    step.unroll(s, vector)
    step.unroll(s, x)
    step.vectorise(s, lane)


def transform_input(s: Schedule, lanes: int) -> str:
    """Transforms each input tile a vector of channels at a time. Returns the loop over tiles."""
    y, x, tiles, channels = s.nest("spread").loops
    vector, lane = step.split(s, channels, lanes)
    arrange(s, "spread", [tiles, vector, y, x, lane])
    step.partition(s, vector)
    _finish_in_registers(s, [y, x, lane], "half_spread", vector, lanes)
    return tiles


def _finish_in_registers(s: Schedule, loops: list[str], half: str, at: str, lanes: int) -> None:
    """Unrolls both halves of a transform, for one vector of channels of one tile."""
    step.compute_at(s, half, at)
    step.transform_layout(s, half, str(Layout.plain(4).blocked(3, lanes)))
    step.store_at(s, half, scope="local")
    y, x, _, channels = s.nest(half).loops
    arrange(s, half, [x, y, channels])
    for *unrolled, lane in (loops, [x, y, channels]):
        for loop in unrolled:
            step.unroll(s, loop)
        step.vectorise(s, lane)
