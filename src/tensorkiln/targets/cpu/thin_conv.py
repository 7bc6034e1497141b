"""Computes a convolution with very few filters, with vectors along its input channels.

Vectors along the filters would be nearly empty. Each lane here sums its own channels, and the lanes
are added once for each result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import ceil_div, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ops import window
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu.channels import scatter_cycles, stage_channels_last
from tensorkiln.targets.cpu.elements import share_out
from tensorkiln.targets.cpu.images import planned_size
from tensorkiln.targets.cpu.machine import Machine, Tile
from tensorkiln.targets.cpu.stencil import staged

_MOST_FILTERS = 4
_MOST_PIXELS = 8
_LANE_SUM_CYCLES = 6


class ThinConv(Algorithm):
    name = "thin"

    def applies(self, problem: Problem) -> bool:
        if not problem.has_anchors("conv") or not has_work(problem):
            return False
        (conv,) = problem.anchors
        w = conv.operands[1]
        if w not in problem.workload.reference.constants or w.dtype is not FLOAT32:
            return False
        filters, channels = map(typical, w.shape[:2])
        lanes = Machine.of(problem.target).lanes(FLOAT32)
        return conv.attributes["groups"] == 1 and filters <= _MOST_FILTERS and channels >= lanes

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(problem.anchors[0].results[0].rank)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"conv": staged(window.conv.compute)}

    def estimate(self, problem: Problem) -> float:
        machine, conv = Machine.of(problem.target), problem.anchors[0]
        (filters, channels, *taps), shape = conv.operands[1].shape, conv.results[0].shape
        tile = Tile(self.default_decisions(problem)["tile_pixels"], typical(filters))
        steps = parts(typical(channels), machine.lanes(FLOAT32)) * typical(product(taps))
        each = steps * machine.step_cycles(tile) / tile.rows + tile.vectors * _LANE_SUM_CYCLES
        pixels = planned_size(product((shape[0], *shape[2:])), shape)
        return each * pixels + scatter_cycles(problem, 1)

    def default_decisions(self, problem: Problem) -> Decisions:
        _, filters, *_, width = problem.anchors[0].results[0].shape
        machine = Machine.of(problem.target)
        most = min(width, _MOST_PIXELS) if isinstance(width, int) else _MOST_PIXELS // 2
        fitting = (n for n in range(most, 1, -1) if machine.holds(Tile(n + 1, typical(filters))))
        return {"tile_pixels": next(fitting, 1)}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        return {"tile_pixels": range(1, self.default_decisions(problem)["tile_pixels"] + 1)}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine, (conv,) = Machine.of(problem.target), expression.anchors
        lanes, shape = machine.lanes(FLOAT32), conv.results[0].shape
        sums, image = s.nest(conv.results[0].name).inputs[0].name, s.readers(conv.operands[0])[0]
        step.precompute(s, s.nest(sums).inputs[1].name, str(Layout.channels_last(len(shape))))
        inline_all_but(s, [image.name])
        stage_channels_last(s, machine, image.name, lanes)
        partial = step.split_reduction(s, s.nest(sums).reduce_roots[0], lanes, keep="inner")

        result = expression.outputs[0].name
        batch, filters, *rows, row = s.nest(result).loops
        tiles, pixel = step.split(s, row, decisions["tile_pixels"], "peel")
        arrange(s, result, [batch, *rows, tiles, pixel, filters])
        if rows:
            outer, count = [batch, *rows], product((shape[0], *shape[2:-1]))
        else:
            runs, tiles = step.split(s, tiles, lanes)
            outer = [batch, runs]
            count = shape[0] * ceil_div(shape[-1], lanes * decisions["tile_pixels"])
        share_out(s, machine, outer, count, self.estimate(problem) / planned_size(count, shape))
        step.partition(s, tiles)
        step.unroll(s, pixel)
        step.vectorise(s, filters)

        for name in (sums, partial):
            nest = s.nest(name)
            step.compute_at(s, name, tiles)
            step.store_at(s, name, scope="local")
            unrolled = [nest.spatial_roots[len(shape) - 1], nest.spatial_roots[1]]
            if name == sums:
                loops = [*unrolled, *nest.reduce_roots]
            else:
                channels, *taps = nest.reduce_roots
                loops = [*taps, channels, *unrolled, nest.spatial_roots[-1]]
            arrange(s, name, loops)
            for loop in unrolled:
                step.unroll(s, loop)
            step.vectorise(s, loops[-1])
