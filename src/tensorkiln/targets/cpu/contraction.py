"""Schedules any product: of matrices, or of a convolution whose rows are output pixels.

A task takes a block of rows and some panels of columns. The block stays in the second-level cache
while each panel streams past it, and the next panel is prefetched meanwhile.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import DType
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import ceil_div, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import channel_block, contiguous_axis, is_plain_read
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Footprints, Sizer, Version
from tensorkiln.targets.common.byte_products import precompute_column_sums
from tensorkiln.targets.common.constants import is_encoded, pack_constant, stored_size
from tensorkiln.targets.common.extents import fewest, parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange, inline_all_but, lay_out_like_operands
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.channels import scatter_cycles
from tensorkiln.targets.cpu.decoding import decode_panel, is_worth_decoding_ahead
from tensorkiln.targets.cpu.elements import map_elements
from tensorkiln.targets.cpu.images import likely_sizes
from tensorkiln.targets.cpu.machine import (
    TASK_CYCLES,
    Machine,
    Tile,
    overlapped,
)
from tensorkiln.targets.cpu.product_caching import (
    LEAST_STEPS,
    Sizes,
    cached_tasks,
    depth_block_of,
    group_order,
    prefetches,
)
from tensorkiln.targets.cpu.sharing import ProductSplit, ProductWork
from tensorkiln.targets.cpu.tiles import (
    accumulate_tile,
    prefetch_results,
    reduction_unroll,
    store_tile,
)

_DECODING_CYCLES = 2


class TileLoops(NamedTuple):
    """Names the loops of a product's result that other stages are computed at."""

    panel: str
    tiles: str
    task: str
    row_task: str | None
    """The loop over tasks, if each has all the columns, so that no other reads its rows."""


class Contraction(Algorithm):
    """Computes a product in register tiles. A subclass says what its rows and columns are."""

    packing_decisions: tuple[str, ...] = ("tile_vectors",)

    @abstractmethod
    def sizes(self, problem: Problem) -> Sizes: ...

    @abstractmethod
    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        """Returns the result's batch loops, row loops and column loop."""

    @abstractmethod
    def panel_layout(self, columns: Tensor, width: int) -> Layout:
        """Lays out `columns` in the order that a tile reads it."""

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return Arithmetic.of(problem)

    def operand_type(self, problem: Problem) -> DType:
        return self.arithmetic(problem).operand_type

    def decodes(self, problem: Problem) -> bool:
        """Says whether each run decodes the weights from the form that the model stores."""
        return is_encoded(problem.workload, problem.anchors[0].operands[1])

    def estimate(self, problem: Problem) -> float:
        machine, sizes, arithmetic = _facts(self, problem)
        columns, depth = typical(sizes.columns), typical(sizes.depth)
        streaming = depth * columns * _weight_size(problem, arithmetic) / machine.streaming_rate
        vectors = parts(columns, machine.lanes(arithmetic.sum_type))
        step_cycles = (
            self.sweep_cycles(problem) + _DECODING_CYCLES * self.decodes(problem) * vectors
        )
        cycles = overlapped(step_cycles * parts(depth, arithmetic.group), streaming)
        return cycles + scatter_cycles(problem, sizes.column_axis)

    def sweep_cycles(self, problem: Problem) -> float:
        """Estimates one step of the reduction for every tile of the result."""
        (machine, sizes, arithmetic), d = _facts(self, problem), self.default_decisions(problem)
        vectors = parts(typical(sizes.columns), machine.lanes(arithmetic.sum_type))
        tile = Tile(d["tile_rows"], d["tile_vectors"])
        return sizes.planned(sizes.batch) * machine.sweep_cycles(
            tile, sizes.planned(sizes.rows), vectors
        )

    def default_decisions(self, problem: Problem) -> Decisions:
        return _general_decisions(self, problem)

    def versions(self, problem: Problem) -> Sequence[Version]:
        sizes, general = self.sizes(problem), self.default_decisions(problem)
        if not sizes.may_have_one_row:
            return ()
        # One row needs a wider tile to hide the latency of its sums, so it reads several panels.
        one = dict(self._decisions(problem, replace(sizes, rows=1)))
        one["tile_panels"] = parts(one["tile_vectors"], general["tile_vectors"])
        one["tile_vectors"] = general["tile_vectors"]
        versions = [Version(sizes.rows, 1, one)]
        # Up to a tile of rows use each decoded weight once, so nothing is gained by storing it.
        if general.get("decode_ahead"):
            versions.append(Version(sizes.rows, general["tile_rows"], {"decode_ahead": 0}))
        return versions

    def _decisions(self, problem: Problem, sizes: Sizes) -> Decisions:
        machine, _, arithmetic = _facts(self, problem)
        lanes, element = machine.lanes(arithmetic.sum_type), arithmetic.operand_type.size
        vectors, depth = parts(typical(sizes.columns), lanes), typical(sizes.depth)
        most_rows = 14 if sizes.has_even_rows else 8
        tile = machine.best_tile(sizes.rows, vectors, most_rows)
        tasks = cached_tasks(machine, sizes, tile, parts(vectors, tile.vectors), element)
        work = ProductWork(
            machine,
            batch=sizes.planned(sizes.batch) if sizes.is_image else fewest(sizes.batch),
            rows=likely_sizes(sizes.rows, sizes.image),
            vectors=vectors,
            steps=depth / arithmetic.group,
            row_bytes=typical(sizes.row_elements) * element,
            vector_bytes=depth * lanes * element,
            decoding=_DECODING_CYCLES * self.decodes(problem),
        )
        tile, tasks = shared_out(
            work, tile, tasks, machine.narrower_tiles(sizes.rows, tile, most_rows)
        )
        block_rows = min(tasks["block_tiles"] * tile.rows, sizes.planned(sizes.rows))
        depth_block = 0 if arithmetic.dot else depth_block_of(machine, sizes, tile, block_rows)
        unroll = reduction_unroll(ceil_div(sizes.inner_depth, arithmetic.group), tile)
        outputs = sizes.batch * sizes.rows * ceil_div(sizes.columns, lanes)
        steps = max(depth / arithmetic.group, LEAST_STEPS)
        is_small = isinstance(outputs, int) and outputs * steps < 2 * TASK_CYCLES
        decisions = {
            "tile_rows": tile.rows,
            "tile_vectors": tile.vectors,
            "tile_panels": 1,
            **tasks,
            **group_order(sizes),
            "depth_block": depth_block,
            "unroll": arithmetic.unroll(unroll),
            **prefetches(machine, sizes, arithmetic, block_rows, depth_block),
            "threaded": int(machine.is_threaded and not is_small),
        }
        if self.decodes(problem):
            weights = problem.anchors[0].operands[1]
            tiles = min(decisions["block_tiles"], parts(sizes.planned(sizes.rows), tile.rows))
            panel_bytes = (decisions["depth_block"] or depth) * tile.vectors * lanes * element
            fits = panel_bytes <= machine.block_bytes
            decisions["decode_ahead"] = int(is_worth_decoding_ahead(problem, weights, tiles, fits))
        return decisions

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, sizes, arithmetic = _facts(self, problem)
        vectors = parts(size(sizes.columns), machine.lanes(arithmetic.sum_type))
        depths = [n for n in (64, 128, 192, 256, 384, 512, 768, 1024) if n < size(sizes.depth)]
        is_one_row_version = sizes.may_have_one_row and size(sizes.rows) == 1
        return {
            **({"decode_ahead": (0, 1)} if self.decodes(problem) else {}),
            "tile_rows": spaces.tile_heights(machine, sizes.rows, size),
            "tile_vectors": spaces.tile_widths(vectors),
            "tile_panels": spaces.tile_widths(vectors) if is_one_row_version else (1,),
            "block_tiles": spaces.block_sizes(parts(size(sizes.rows), 4)),
            "task_panels": spaces.block_sizes(vectors),
            "share_blocks": (0, 1),
            **dict.fromkeys(group_order(sizes), (0, 1)),
            "depth_block": (0, *depths) if not arithmetic.dot else (0,),
            "unroll": spaces.unrollings(ceil_div(sizes.inner_depth, arithmetic.group)),
            "prefetch": (0, 1, 2),
            "prefetch_results": (0, 1),
            "threaded": (0, 1) if machine.is_threaded else (0,),
        }

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        machine, sizes, arithmetic = _facts(self, problem)
        batch, rows, columns, depth = map(
            size, (sizes.batch, sizes.rows, sizes.columns, sizes.depth)
        )
        lanes, element = machine.lanes(arithmetic.sum_type), arithmetic.operand_type.size
        tile = Tile(decisions["tile_rows"], decisions["tile_panels"] * decisions["tile_vectors"])
        vectors = parts(columns, lanes)
        block, panels = decisions["block_tiles"] * tile.rows, parts(vectors, tile.vectors)
        strip, stretch = decisions["task_panels"], decisions["depth_block"] or depth
        if block >= 2 * rows + tile.rows or strip >= 2 * panels:
            return None  # A smaller block gives the same code.
        if not spaces.is_worth_trying(machine, tile, decisions["unroll"]):
            return None
        blocks, strips = parts(rows, block), parts(panels, strip)
        tasks = strips * (batch * blocks if decisions["share_blocks"] else 1)
        fill = min(rows / (blocks * block), 1) if blocks > 1 and decisions["share_blocks"] else 1
        fill *= panels / (strips * strip) if strips > 1 else 1
        panel_bytes = stretch * tile.vectors * lanes * element
        return {
            **spaces.tile_footprints(machine, tile, decisions["unroll"], rows, vectors),
            **spaces.task_footprints(machine, tasks if decisions["threaded"] else 1, fill),
            "panel_l1": panel_bytes / machine.l1_bytes,
            "tile_l1": stretch * tile.rows * element / machine.l1_bytes,
            "block_l2": min(block, rows) * size(sizes.row_elements) * element / machine.l2_bytes,
            "weights_l2": depth * columns * element / machine.l2_bytes,
            "weight_passes": blocks,
            "row_passes": strips,
            "panel_uses": min(block, rows) / tile.rows,
            "depth": depth,
        }

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine, sizes = Machine.of(problem.target), self.sizes(problem)
        sums, left, right = ProductStages.behind(expression.anchors[0].results[0])
        lanes = machine.lanes(sums.dtype)
        width = decisions["tile_vectors"] * lanes
        dot = self.arithmetic(problem).dot
        panels = self.panel_layout(right, width)
        panels = panels.blocked(panels.order[-1], dot.group) if dot else panels
        precompute_column_sums(s)
        packed = pack_constant(s, right, panels) if s.is_constant(right) else []
        decodes_ahead = bool(packed and decisions.get("decode_ahead"))
        is_staged = decodes_ahead or not packed
        inline_all_but(s, [left.name, right.name] if is_staged else [left.name])
        run = self._blocked_run(s, left, sizes, decisions)

        panel, tiles, task, row_task = self.tile_result(s, expression, problem, decisions, lanes)
        tiled, stretch = sums.name, panel
        if decisions["depth_block"]:
            tiled, stretch, tiles = _block_depth(s, sums.name, panel, lanes, decisions)
        depth = accumulate_tile(s, tiled, tiles, lanes, decisions["unroll"], dot, run)

        for buffer in packed if decisions["prefetch"] else ():
            step.prefetch(s, buffer, over=stretch, at=depth, distance=decisions["prefetch"])
        if packed and decisions["prefetch_next"]:
            step.prefetch_beyond(s, packed[-1], task, depth, machine.next_weight_bytes)
        if decisions["prefetch_results"] and not decisions["depth_block"]:
            prefetch_results(s, expression.outputs[0], tiles, depth)
        if decodes_ahead:
            decode_panel(s, right.name, stretch, panels, lanes)
        elif not packed:
            is_reused = sizes.planned(sizes.rows) > 4 * decisions["tile_rows"]
            self._stage_columns(s, machine, right, panel, panels, is_reused or dot is not None)
        if run:
            step.inline(s, left.name)
        else:
            self._stage_rows(s, machine, left, row_task, dot is not None)

    def tile_result(
        self,
        s: Schedule,
        expression: Expression,
        problem: Problem,
        decisions: Decisions,
        lanes: int,
    ) -> TileLoops:
        """Cuts the result into tasks, those into panels, and those into register tiles."""
        width = decisions["tile_panels"] * decisions["tile_vectors"] * lanes
        result = expression.outputs[0].name
        batch, rows, columns = self.result_loops(s, result, problem)
        arrange(s, result, [*batch, *rows, columns])
        tiles, row = step.split(s, step.fuse(s, rows), decisions["tile_rows"], "peel")
        block, tiles = step.split(s, tiles, decisions["block_tiles"])
        panel, column = step.split(s, columns, width, "peel")
        strip, panel = step.split(s, panel, decisions["task_panels"])
        blocks = (
            [*batch[:-1], block, batch[-1]] if decisions.get("groups_inside") else [*batch, block]
        )
        arrange(s, result, [*blocks, strip, panel, tiles, row, column])
        task = step.fuse(s, [*blocks, strip]) if decisions["share_blocks"] else strip
        if decisions["threaded"]:
            step.parallel(s, task)
        store_tile(s, row, column, lanes)
        has_all_columns = decisions["task_panels"] * width >= typical(self.sizes(problem).columns)
        return TileLoops(panel, tiles, task, task if has_all_columns else None)

    def _blocked_run(
        self, s: Schedule, left: Tensor, sizes: Sizes, decisions: Decisions
    ) -> int | None:
        """Returns the block of an image's channels, if the sum can read whole blocks in place."""
        block = channel_block(s, s.nest(left.name)) if self.depth_axis(left) == 1 else None
        stretch = decisions["depth_block"] or sizes.inner_depth
        if decisions["depth_block"] and sizes.depth != sizes.inner_depth:
            return None
        if block and stretch % block == 0 and sizes.inner_depth % stretch == 0:
            return block
        return None

    def _stage_columns(
        self,
        s: Schedule,
        machine: Machine,
        right: Tensor,
        panel: str,
        layout: Layout,
        must_pack: bool,
    ) -> None:
        nest = s.nest(right.name)
        column = nest.axes[layout.parts[-1][0]]
        if (
            is_plain_read(s, nest, nest.axes)
            and contiguous_axis(s, nest) is column
            and not must_pack
        ):
            step.inline(s, right.name)
        else:
            step.compute_at(s, right.name, panel)
            step.transform_layout(s, right.name, str(layout))
            map_elements(s, machine, right.name, threaded=False)

    def _stage_rows(
        self, s: Schedule, machine: Machine, left: Tensor, task: str | None, in_groups: bool
    ) -> None:
        """Copies the rows, for each task or else once, unless they can be read where they are."""
        nest = s.nest(left.name)
        axis = self.depth_axis(left)
        is_shallow = not in_groups and typical(left.shape[axis]) < machine.lanes(left.dtype)
        is_adjacent = is_shallow or contiguous_axis(s, nest) is nest.axes[axis]
        if is_adjacent and is_plain_read(s, nest, nest.axes[axis:]):
            step.inline(s, left.name)
            return
        if is_shallow:
            lay_out_like_operands(s, left.name)
        else:
            order = [other for other in range(left.rank) if other != axis]
            step.transform_layout(s, left.name, str(Layout.permuted([*order, axis])))
        if task:
            step.compute_at(s, left.name, task)
        map_elements(s, machine, left.name, threaded=task is None)

    @abstractmethod
    def depth_axis(self, rows: Tensor) -> int:
        """Returns the axis of `rows` that the innermost reduction loop runs along."""


@lru_cache(maxsize=256)
def _facts(algorithm: Contraction, problem: Problem) -> tuple[Machine, Sizes, Arithmetic]:
    arithmetic = algorithm.arithmetic(problem)
    return arithmetic.machine(problem.target), algorithm.sizes(problem), arithmetic


@lru_cache(maxsize=1024)
def _general_decisions(algorithm: Contraction, problem: Problem) -> Decisions:
    return algorithm._decisions(problem, algorithm.sizes(problem))


def shared_out(
    work: ProductWork, tile: Tile, tasks: Decisions, narrower: Sequence[Tile]
) -> tuple[Tile, Decisions]:
    """Returns the tile and the decisions on tasks, with smaller ones if cores would idle."""
    usual = ProductSplit(
        tile, tasks["block_tiles"], tasks["task_panels"] * tile.vectors < work.vectors
    )
    if (best := work.best(usual, narrower)) == usual:
        return tile, tasks
    panels = 1 if best.by_panels else parts(work.vectors, best.tile.vectors)
    return best.tile, {"block_tiles": best.block_tiles, "task_panels": panels, "share_blocks": 1}


def _weight_size(problem: Problem, arithmetic: Arithmetic) -> float:
    """Gives the bytes that each element of the right operand takes in memory."""
    if arithmetic.is_quantised:
        return arithmetic.operand_type.size
    return stored_size(problem.workload, problem.anchors[0].operands[1])


def _block_depth(
    s: Schedule, sums: str, panel: str, lanes: int, decisions: Decisions
) -> tuple[str, str, str]:
    """Adds up a panel's sums in scratch, one block of the reduction after another.

    Returns the stage for one block, the loop over the blocks, and the loop over its tiles.
    """
    terms, extents = decisions["depth_block"], [axis.extent for axis in s.nest(sums).reduce_axes]
    *window, loop = s.nest(sums).reduce_roots
    if product(extents[:-1]) != 1:
        if extents[-1] % terms == 0:
            loop = step.fuse_reduction(s, sums)
        else:  # Whole rows of the window make a block, so that no loop needs a division.
            loop, terms = window[0], max(terms // typical(product(extents[1:])), 1)
    partial = step.split_reduction(s, loop, terms, keep="outer")
    step.compute_at(s, sums, panel)
    *_, rows, columns = s.nest(sums).spatial_roots
    tiles, row = step.split(s, rows, decisions["tile_rows"], "peel")
    arrange(s, sums, [loop, tiles, row, columns])
    store_tile(s, row, columns, lanes)
    return partial, loop, tiles
