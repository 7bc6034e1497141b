"""Computes attention on tensor cores, with 16 queries in each warp and no scores in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import product, round_up
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer
from tensorkiln.targets.common.attention import AttentionParts, FusedAttention, as_one_expression
from tensorkiln.targets.common.attention_forms import only_zeroes_rows
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.gpu import fragments
from tensorkiln.targets.gpu.fragments import PAIR, slab_bytes
from tensorkiln.targets.gpu.instructions import LANES, ROWS
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.running_softmax import MOST_QUERIES, STAGES, RunningSoftmax
from tensorkiln.targets.gpu.steps import bind_blocks
from tensorkiln.targets.gpu.tiles import spread_tile
from tensorkiln.targets.gpu.vocabulary import PIPELINES, SHUFFLED, SPREAD, THREAD_X, WARP

_WARPS = 1, 2, 4, MOST_QUERIES // ROWS
_HEAD_SIZES = range(ROWS, 129)
"""A lane's share of a wider head would not fit in its registers."""


def _head_sizes(problem: Problem) -> list[int]:
    """Returns those of the keys and the values, padded."""
    found = AttentionParts.of(problem)
    return [typical(round_up(x.shape[-1], ROWS)) for x in found.heads]


def _block_keys(problem: Problem) -> int:
    return 64 if max(_head_sizes(problem)) <= 64 else 32


def _type(problem: Problem) -> DType | None:
    """Returns the type to multiply in. The weights are rounded to it, which must be allowed."""
    found, target = AttentionParts.of(problem), problem.target
    operands = *found.scoring.operands, found.mixing.operands[1]
    dtype = fragments.float_type(operands, Gpu.of(target), target.insists_on_full)
    return dtype if target.is_fast or dtype is problem.workload.reference.outputs[0].dtype else None


class WarpAttention(FusedAttention):
    name = "mma_attention"

    def applies(self, problem: Problem) -> bool:
        if not super().applies(problem) or not _type(problem):
            return False
        found = AttentionParts.of(problem)
        return (
            found.softmax.operands[0].dtype is FLOAT32
            and all(
                isinstance(x.shape[-1], int) and x.shape[-1] in _HEAD_SIZES for x in found.heads
            )
            and only_zeroes_rows(found)
            and self.footprints(problem, {"warps": 1, "stages": 2}, typical) is not None
        )

    def operand_type(self, problem: Problem) -> DType:
        return _type(problem) or problem.working_type

    def estimate(self, problem: Problem) -> float:
        return typical(product(AttentionParts.of(problem).mixing.results[0].shape)) / 2

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        dtype, block = self.operand_type(problem), _block_keys(problem)
        return as_one_expression(
            problem, lambda found: RunningSoftmax(found, dtype, block).result()
        )

    def default_decisions(self, problem: Problem) -> Decisions:
        queries = typical(AttentionParts.of(problem).scoring.results[0].shape[-2])
        wanted = ({"warps": n, "stages": 2} for n in (4, 2, 1) if n // 2 * ROWS < queries)
        return next(each for each in wanted if self.footprints(problem, each, typical))

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        return {"warps": _WARPS, "stages": list(PIPELINES)}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        gpu, dtype, warps = Gpu.of(problem.target), self.operand_type(problem), decisions["warps"]
        (depth, width), block = _head_sizes(problem), _block_keys(problem)
        slabs = slab_bytes(block, depth * dtype.size, dtype)
        slabs += slab_bytes(width, block * dtype.size, dtype)
        shared = slab_bytes(warps * ROWS, depth * dtype.size, dtype) + decisions["stages"] * slabs
        if shared > gpu.shared_bytes or warps * LANES > gpu.max_threads:
            return None
        *heads, queries, _ = AttentionParts.of(problem).scoring.results[0].shape
        blocks = size(product(heads)) * parts(size(queries), warps * ROWS)
        return {
            "blocks": blocks / gpu.processors,
            "threads": warps * LANES,
            "shared": shared / gpu.shared_bytes,
        }

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        inline_all_but(s, STAGES)
        warps, (depth, width), keys = decisions["warps"], _head_sizes(problem), _block_keys(problem)
        *batch, queries, columns = s.nest(expression.outputs[0].name).loops
        block, rows = step.split(s, queries, warps * ROWS, "pad")
        bind_blocks(s, [*batch, block])
        warp, rows = _by_warps(s, rows)
        fragments.deal_sums(s, rows, columns)
        _reduce_in_quads(s, STAGES.mass, warp)

        rows, members = spread_tile(s, STAGES.running, block, warps * ROWS, fragments.QUAD)
        (key_blocks,), (warp, rows) = s.nest(STAGES.running).reduce_roots, _by_warps(s, rows)
        arrange(s, STAGES.running, [key_blocks, warp, rows, members])
        _by_members(s, rows, members)
        step.annotate(s, key_blocks, PIPELINES[decisions["stages"]].name)

        steps = _multiply(s, STAGES.mixed, warp, width)
        fragments.feed(s, s.tensor(STAGES.values), steps, key_blocks, warps, keys * width, True)
        run = 1 if self.operand_type(problem) is FLOAT32 else PAIR
        fragments.deal_sums(s, *spread_tile(s, STAGES.operands, warp, ROWS, keys), run)
        _by_members(s, *spread_tile(s, STAGES.lane_mass, warp, ROWS, fragments.QUAD))
        fragments.deal_sums(s, *spread_tile(s, STAGES.weights, warp, ROWS, keys))
        _reduce_in_quads(s, STAGES.peak, warp)
        _by_members(s, *spread_tile(s, STAGES.lane_peak, warp, ROWS, fragments.QUAD))
        fragments.deal_sums(s, *spread_tile(s, STAGES.logits, warp, ROWS, keys))
        steps = _multiply(s, STAGES.scores, warp, keys)
        fragments.feed(s, s.tensor(STAGES.keys), steps, key_blocks, warps, keys * depth, True)
        fragments.feed(
            s, s.tensor(STAGES.queries), steps, block, warps, warps * ROWS * depth, False
        )


def _by_warps(s: Schedule, queries: str) -> tuple[str, str]:
    warp, rows = step.split(s, queries, ROWS, "pad")
    step.annotate(s, warp, WARP.name)
    return warp, rows


def _multiply(s: Schedule, name: str, warp: str, columns: int) -> str:
    loops = spread_tile(s, name, warp, ROWS, columns)
    return fragments.multiply(s, *loops, s.nest(name).reduce_roots[0])


def _by_members(s: Schedule, rows: str, members: str) -> None:
    """Schedules a stage that has an element for each query and each lane of its quad."""
    name, (own, quad) = s.owner(rows).name, fragments.deal_rows(s, rows)
    loops = s.nest(name).loops
    terms = loops[loops.index(members) + 1 :]
    arrange(s, name, [quad, members, own, *terms])
    step.annotate(s, step.fuse(s, [quad, members]), THREAD_X.name)
    for loop in (own, *terms):
        step.unroll(s, loop)


def _reduce_in_quads(s: Schedule, name: str, warp: str) -> None:
    nest = s.nest(name)
    step.compute_at(s, name, warp)
    step.widen(s, name, [*(1 for _ in nest.axes[1:]), ROWS])
    step.store_at(s, name, scope=SPREAD.name)
    own, quad = fragments.deal_rows(s, nest.spatial_roots[-1])
    arrange(s, name, [quad, own, *nest.reduce_roots])
    step.annotate(s, quad, THREAD_X.name)
    step.unroll(s, own)
    step.annotate(s, nest.reduce_roots[0], SHUFFLED.name)
