"""Offers Winograd convolution with its products in 16-bit integers, for `-precision=fast`.

The transforms stay in float32. Each point of a transformed tile is rounded by itself, as a row.
"""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32, INT16, DType
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.rounding import (
    COLUMN_CODES,
    ROW_CODES,
    ROW_SCALES,
    Chunks,
    rounded_columns,
    rounded_rows,
    rounded_sums,
)
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu.channels import stage_channels_last
from tensorkiln.targets.cpu.machine import Machine
from tensorkiln.targets.cpu.rounded_steps import (
    accumulate_chunks,
    may_round,
    pack_columns,
    reduction_steps,
    rounded_arithmetic,
    rounding_cycles,
    schedule_rounding,
    weight_cycles,
)
from tensorkiln.targets.cpu.winograd import Winograd, transform_input

_STAGED = ("image", "half_spread", "spread", ROW_SCALES, ROW_CODES, "products", "half_tiles")


class RoundedWinograd(Winograd):
    def __init__(self, tile: int) -> None:
        super().__init__(tile)
        self.name = f"{self.name}_int16"

    def applies(self, problem: Problem) -> bool:
        return super().applies(problem) and may_round(problem)

    def operand_type(self, problem: Problem) -> DType:
        return INT16

    def _multiply(self, spread: Tensor, filters: Tensor) -> Tensor:
        span, _, count, channels = filters.shape
        columns = rounded_columns(
            (count, span, span, channels), lambda i: filters[i[1], i[2], i[0], i[3]]
        )
        shape, rows = (*spread.shape[:3], count), rounded_rows(spread)
        return rounded_sums(shape, (), rows, columns, lambda i, _: (i[:3], (i[3], *i[:2])))

    def _decodes(self, problem: Problem) -> bool:
        return False

    def _machine(self, problem: Problem) -> Machine:
        return rounded_arithmetic(problem).machine(problem.target)

    def _chunks(self, problem: Problem) -> Chunks:
        return Chunks.of(self._sizes(problem)[1])

    def _steps(self, problem: Problem) -> float:
        return reduction_steps(rounded_arithmetic(problem), self._chunks(problem))

    def _weight_cycles(self, machine: Machine) -> float:
        return weight_cycles(machine)

    def _inner_steps(self, problem: Problem) -> int:
        return self._chunks(problem).length // rounded_arithmetic(problem).group

    def estimate(self, problem: Problem) -> float:
        rows = self._points * self._planned_tiles(problem)
        each = rounding_cycles(self._machine(problem), self._chunks(problem))
        return super().estimate(problem) + rows * each

    def default_decisions(self, problem: Problem) -> Decisions:
        decisions = super().default_decisions(problem)
        return {**decisions, "unroll": rounded_arithmetic(problem).unroll(decisions["unroll"])}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = self._machine(problem)
        lanes, dot = machine.lanes(FLOAT32), rounded_arithmetic(problem).dot
        pack_columns(s, 0, decisions["tile_vectors"] * lanes)
        inline_all_but(s, _STAGED)
        stage_channels_last(s, machine, "image", lanes)
        loops = self._tile_result(s, expression, machine, decisions)
        depth = accumulate_chunks(s, loops.tiles, lanes, decisions["unroll"], dot)
        if decisions["prefetch"]:
            step.prefetch(s, COLUMN_CODES, loops.point, depth, decisions["prefetch"])
        if decisions["prefetch_next"]:
            step.prefetch_beyond(s, COLUMN_CODES, loops.task, depth, machine.next_weight_bytes)

        if not decisions["share_input"]:
            step.compute_at(s, ROW_CODES, loops.task)
        y, x, tiles, chunks, terms = s.nest(ROW_CODES).loops
        arrange(s, ROW_CODES, [tiles, y, x, chunks, terms])
        schedule_rounding(s, machine)
        if decisions["share_input"] and machine.is_threaded:
            step.parallel(s, tiles)

        # A tile is rounded as soon as it is transformed, so a block holds only the codes.
        step.compute_at(s, "spread", tiles)
        step.store_at(s, "spread", padding=[[2, lanes]])
        transform_input(s, lanes)
