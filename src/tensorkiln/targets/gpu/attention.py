"""Computes a product, a softmax over its rows and a second product, a few queries to a block.

Their scores against every key stay in shared memory if they fit, and else go to the workspace.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import product
from tensorkiln.ir.tensor import Stage, stages_of
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer
from tensorkiln.targets.common.attention import AttentionParts, FusedAttention
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.gpu import forms, tiles
from tensorkiln.targets.gpu.forms import DEPTH, PLAIN
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import bind_blocks, reduce_across_threads
from tensorkiln.targets.gpu.tiles import BlockTile, Side
from tensorkiln.targets.gpu.vocabulary import SHARED

_PRODUCTS = "score", "mix"
_MOST_THREADS = 256


def _tiles(decisions: Decisions) -> list[BlockTile]:
    rows, threads = Side(decisions["row_threads"], decisions["row_each"]), decisions["threads"]
    return [
        BlockTile(rows, Side(threads, decisions[f"{which}_each"]), DEPTH) for which in _PRODUCTS
    ]


def _widest(problem: Problem) -> list[int]:
    """Returns the widest tiles along the queries, the keys and the values' features."""
    scores, result = (each.results[0].shape for each in AttentionParts.of(problem).products)
    return list(map(PLAIN.widest_tile, (*scores[-2:], result[-1])))


def _staging_bytes(problem: Problem, decisions: Decisions) -> int:
    """Counts the bytes of shared memory for everything but the scores."""
    element, (first, second) = (
        AttentionParts.of(problem).scoring.results[0].dtype.size,
        _tiles(decisions),
    )
    statistics = 2 * first.rows.width * (first.columns.threads + 16) * element
    return first.shared_bytes(element) + second.shared_bytes(element) + statistics + 256


class GpuAttention(FusedAttention):
    name = "gpu_attention"

    def estimate(self, problem: Problem) -> float:
        return typical(product(AttentionParts.of(problem).mixing.results[0].shape))

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"matmul": partial(forms.matmul_as_product, flatten=False)}

    def default_decisions(self, problem: Problem) -> Decisions:
        gpu, (queries, *columns) = Gpu.of(problem.target), _widest(problem)
        threads = min(16, *columns)
        row_threads = min(8, queries, gpu.max_threads // threads)
        most = 4 if AttentionParts.of(problem).scoring.results[0].dtype.size <= 4 else 2
        return {
            "threads": threads,
            "row_threads": row_threads,
            "row_each": min(2, queries // row_threads),
            **{
                f"{x}_each": min(most, n // threads)
                for x, n in zip(_PRODUCTS, columns, strict=True)
            },
            "unroll": int(gpu.kind == "cuda"),
        }

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        space = dict.fromkeys(("row_each", "score_each", "mix_each"), tiles.TILE_SIZES)
        return {**space, "threads": (8, 16, 32), "row_threads": (1, 2, 4, 8, 16), "unroll": (0, 1)}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        gpu, (first, second) = Gpu.of(problem.target), _tiles(decisions)
        widths = first.rows.width, first.columns.width, second.columns.width
        staging = _staging_bytes(problem, decisions) / gpu.shared_bytes
        if any(width > widest for width, widest in zip(widths, _widest(problem), strict=True)):
            return None
        if first.threads > min(gpu.max_threads, _MOST_THREADS) or staging > 1:
            return None
        *heads, queries, _ = AttentionParts.of(problem).scoring.results[0].shape
        blocks = size(product(heads)) * parts(size(queries), first.rows.width)
        return {"blocks": blocks / gpu.processors, "threads": first.threads, "shared": staging}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        found = AttentionParts.of(problem, expression)
        scoring, mixing = (ProductStages.behind(each.results[0]) for each in found.products)
        (logits,), (first, second) = found.softmax.operands, _tiles(decisions)
        stages = stages_of(found.softmax.results, [logits])
        statistics = [each.name for each in stages if isinstance(each, Stage) and each.reducer]
        inline_all_but(s, [logits.name, *(x.name for each in (scoring, mixing) for x in each)])

        def multiply(rows: str, columns: str, factors: ProductStages, tile: BlockTile) -> None:
            panels, columns = step.split(s, columns, tile.columns.width)
            arrange(s, s.owner(rows).name, [panels, rows, columns])
            tiles.store_tile(s, rows, columns, tile, x_is_rows=False)
            tiles.accumulate_tile(s, factors, panels, tile, False, bool(decisions["unroll"]))

        *batch, queries, columns = s.nest(expression.outputs[0].name).loops
        block, rows = step.split(s, queries, first.rows.width)
        bind_blocks(s, [*batch, block])
        multiply(rows, columns, mixing, second)
        for name in reversed(statistics):
            across = logits.rank - 2, first.rows.threads
            reduce_across_threads(s, name, block, first.columns.threads, across)
        step.compute_at(s, logits.name, block)
        size = first.rows.width * logits.shape[-1] * logits.dtype.size
        room = Gpu.of(problem.target).shared_bytes - _staging_bytes(problem, decisions)
        if isinstance(size, int) and size <= room:
            step.store_at(s, logits.name, scope=SHARED.name)
        *_, rows, columns = s.nest(logits.name).loops
        multiply(rows, columns, scoring, first)
