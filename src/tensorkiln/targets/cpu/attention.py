"""Computes a product, a softmax over its rows and a second product, a few queries at a time.

The scores of those queries against every key stay in the first-level cache, so memory is linear in
the sequence length.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tensorkiln import schedule as step
from tensorkiln.codegen.reciprocals import without_division
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.expr import Expr, call
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute, inlined, stages_of
from tensorkiln.ops.elementwise import broadcast_indices, common_shape
from tensorkiln.ops.reduction import normalised, softmax_of
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import contiguous_axis, is_plain_read
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer, Version
from tensorkiln.targets.common.attention import AttentionParts, FusedAttention
from tensorkiln.targets.common.extents import fewest, parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.elements import map_elements, map_inner, prepare_reduction
from tensorkiln.targets.cpu.gemm import matmul_as_product, matrix_panels
from tensorkiln.targets.cpu.machine import Machine, Tile
from tensorkiln.targets.cpu.sharing import fastest, finish_cycles, likely_extents, smaller_blocks
from tensorkiln.targets.cpu.tiles import accumulate_tile, reduction_unroll, store_tile

_GROUP_ROWS, _OPEN_TASK_ROWS = 12, 192
_WIDE_VECTORS = 4
_SOFTMAX_STEPS = 32
"""A softmax takes as long as this many steps of a product."""
_PACKING_ROWS, _COLD_PACKING_ROWS = 6, 20
"""Packing a head's keys and values takes as long as this many queries, if prefetched and if not."""


class Attention(FusedAttention):
    name = "attention"

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        dtype = AttentionParts.of(problem).scoring.results[0].dtype
        multiply = partial(matmul_as_product, arithmetic=Arithmetic(dtype, dtype), flatten=False)
        fractions: dict[Tensor, tuple[Tensor, Tensor]] = {}

        def softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
            weights, mass = softmax_of(x, axes)
            result = normalised(weights, mass)
            fractions[result] = weights, mass
            return result

        def matmul(a: Tensor, b: Tensor) -> Tensor:
            """Multiplies, then divides the short result rows to save a pass over long ones."""
            weights, mass = fractions.get(a, (a, None))
            return multiply(weights, b) if mass is None else normalised(multiply(weights, b), mass)

        def divide(a: Tensor, b: Tensor) -> Tensor:
            """Scales the scores by a reciprocal. What follows the second product stays exact."""
            shape = common_shape([a.shape, b.shape])

            def element(i: Indices) -> Expr:
                dividend, divisor = (x[broadcast_indices(x.shape, i)] for x in (a, b))
                if fractions or b.shape:
                    return call("div", dividend, divisor)
                return without_division(call("div", dividend, inlined(divisor)))

            return compute("div", shape, element)

        return {"matmul": matmul, "softmax": softmax, "div": divide}

    def estimate(self, problem: Problem) -> float:
        found = AttentionParts.of(problem)
        lanes = Machine.of(problem.target).lanes(found.scoring.results[0].dtype)
        return found.typical_terms / lanes

    def default_decisions(self, problem: Problem) -> Decisions:
        return self._decisions(problem, _queries(problem))

    def versions(self, problem: Problem) -> Sequence[Version]:
        """Offers a version for a single query, unless there would then be a single key as well."""
        *_, queries, keys = AttentionParts.of(problem).scoring.results[0].shape
        return () if queries == keys else [Version(queries, 1, self._decisions(problem, 1))]

    def _decisions(self, problem: Problem, queries: Index) -> Decisions:
        machine, (scoring, mixing) = Machine.of(problem.target), AttentionParts.of(problem).products
        *batch, _, keys = scoring.results[0].shape
        lanes, is_fixed = machine.lanes(scoring.results[0].dtype), isinstance(queries, int)

        # Scores that leave the first-level cache anyway might as well share more of each panel.
        element = scoring.results[0].dtype.size
        group = _GROUP_ROWS * (1 + (_GROUP_ROWS * typical(keys) * element > machine.l1_bytes))
        group = min(group, typical(queries)) if is_fixed else group

        def tile(columns: Index) -> Tile:
            vectors = parts(typical(columns), lanes)
            is_tall = is_fixed and vectors < _WIDE_VECTORS
            return machine.best_tile(group, vectors, _GROUP_ROWS if is_tall else _GROUP_ROWS // 2)

        first, second = tile(keys), tile(mixing.results[0].shape[-1])
        widths = scoring.operands[0].shape[-1] + mixing.results[0].shape[-1]
        row_cycles = typical(keys) * (typical(widths) + _SOFTMAX_STEPS) / lanes / 2
        prefetch = 0
        if isinstance(queries, int) and queries >= _GROUP_ROWS and isinstance(keys, int):
            # A head, the next, and the packed copy must all stay in the cache.
            prefetch = 1 + (3 * keys * typical(widths) * element <= machine.block_bytes)
        packing = _PACKING_ROWS if prefetch == 2 else _COLD_PACKING_ROWS
        return {
            "group_rows": group,
            "task_groups": _task_groups(
                machine, fewest(product(batch)), queries, group, row_cycles, packing
            ),
            "score_rows": first.rows,
            "score_vectors": first.vectors,
            "score_unroll": reduction_unroll(scoring.operands[0].shape[-1], first),
            "mix_rows": second.rows,
            "mix_vectors": second.vectors,
            "mix_unroll": reduction_unroll(keys, second),
            "prefetch": prefetch,
        }

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, queries = Machine.of(problem.target), _queries(problem)
        groups = (1, 2, 4, 6, 7, 8, 10, 12, 14, 16, 18, 24, 32, 48, 64)
        space: dict[str, Sequence[int]] = {
            "group_rows": [rows for rows in groups if rows <= max(size(queries), 1)],
            "task_groups": spaces.block_sizes(parts(size(queries), 4)),
            "prefetch": (0, 1, 2) if isinstance(queries, int) else (0,),
        }
        for which, each in zip(("score", "mix"), AttentionParts.of(problem).products, strict=True):
            vectors = parts(size(each.results[0].shape[-1]), machine.lanes(each.results[0].dtype))
            space[f"{which}_rows"] = spaces.tile_heights(machine, queries, size)[:16]
            space[f"{which}_vectors"] = spaces.tile_widths(vectors)
            space[f"{which}_unroll"] = spaces.unrollings(each.operands[0].shape[-1])
        return space

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        machine, scores = Machine.of(problem.target), AttentionParts.of(problem).scoring.results[0]
        heads, (queries, keys) = size(product(scores.shape[:-2])), map(size, scores.shape[-2:])
        group, task = decisions["group_rows"], decisions["group_rows"] * decisions["task_groups"]
        if task >= 2 * queries + group:
            return None
        blocks = parts(queries, task)
        found = spaces.task_footprints(machine, heads * blocks, queries / (blocks * task))
        for which, each in zip(("score", "mix"), AttentionParts.of(problem).products, strict=True):
            tile = Tile(decisions[f"{which}_rows"], decisions[f"{which}_vectors"])
            unroll = decisions[f"{which}_unroll"]
            if tile.rows > group or not spaces.is_worth_trying(machine, tile, unroll):
                return None
            vectors = parts(size(each.results[0].shape[-1]), machine.lanes(scores.dtype))
            found |= spaces.tile_footprints(machine, tile, unroll, group, vectors, f"{which}_")
        scores_bytes = group * keys * scores.dtype.size
        return found | {"tile_l1": scores_bytes / machine.l1_bytes, "weight_passes": blocks}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = Machine.of(problem.target)
        found = AttentionParts.of(problem, expression)
        scoring, mixing = (ProductStages.behind(each.results[0]) for each in found.products)
        (logits,), lanes = found.softmax.operands, machine.lanes(scoring.sums.dtype)
        row_stages = [stage.name for stage in stages_of(found.softmax.results, [logits])[:-1]]
        if found.softmax.results[0] is not found.mixing.operands[0]:
            row_stages.append(mixing.rows.name)
        operands = [scoring.rows, scoring.columns, mixing.columns]
        inline_all_but(s, [logits.name, *row_stages, *(tensor.name for tensor in operands)])

        def multiply(result: str, rows: str, columns: str, sums: Tensor, which: str) -> None:
            tiles, row = step.split(s, rows, decisions[f"{which}_rows"], "peel")
            panel, column = step.split(s, columns, decisions[f"{which}_vectors"] * lanes, "peel")
            arrange(s, result, [panel, tiles, row, column])
            store_tile(s, row, column, lanes)
            accumulate_tile(s, sums.name, tiles, lanes, decisions[f"{which}_unroll"])

        result = expression.outputs[0].name
        *batch, queries, columns = s.nest(result).loops
        group, rows = step.split(s, queries, decisions["group_rows"])
        block, group = step.split(s, group, decisions["task_groups"])
        task = step.fuse(s, [*batch, block])
        if machine.is_threaded:
            step.parallel(s, task)
        multiply(result, rows, columns, mixing.sums, "mix")
        for name in (logits.name, *row_stages):  # Whole vectors in each row keep them aligned.
            if not s.nest(name).reducer:
                step.transform_layout(
                    s, name, str(Layout.plain(logits.rank).blocked(logits.rank - 1, lanes))
                )
        for name in reversed(row_stages):
            lanes_stage = prepare_reduction(s, machine, name)
            step.compute_at(s, name, group)
            map_inner(s, machine, name, lanes_stage)
        step.compute_at(s, logits.name, group)
        *_, rows, columns = s.nest(logits.name).loops
        multiply(logits.name, rows, columns, scoring.sums, "score")

        # The softmax leaves memory idle, so it fetches this group's result and the next group's
        # queries. With a `prefetch` of 2 it also fetches the next task's keys and values.
        weights = s.nest(row_stages[1])
        if decisions["prefetch"] and (row := weights.spatial_roots[-2]) in weights.loops:
            step.prefetch_lines(s, result, group, row, distance=0)
            for tensor in operands if decisions["prefetch"] > 1 else operands[:1]:
                for source in s.nest(tensor.name).inputs:
                    if source in s.inputs:
                        over = group if tensor is scoring.rows else task
                        step.prefetch_lines(s, source.name, over, row)

        is_reused = decisions["task_groups"] > 1
        for tensor, which in zip(operands, (None, "score", "mix"), strict=True):
            nest = s.nest(tensor.name)
            is_ready = (
                is_plain_read(s, nest, nest.axes[-2:]) and contiguous_axis(s, nest) is nest.axes[-1]
            )
            if is_ready and not (which and is_reused):
                step.inline(s, tensor.name)
                continue
            step.compute_at(s, tensor.name, task if which else group)
            if which:
                layout = matrix_panels(tensor, decisions[f"{which}_vectors"] * lanes)
                step.transform_layout(s, tensor.name, str(layout))
            map_elements(s, machine, tensor.name, threaded=False)


def _task_groups(
    machine: Machine, heads: int, queries: Index, group: int, row_cycles: float, packing: int
) -> int:
    """Divides a head only if cores would idle, since each task packs its keys and values again."""
    counts = likely_extents(queries)

    def cycles(groups: int, cores: int) -> float:
        def at(rows: int) -> float:
            pieces, task = parts(rows, groups * group), min(groups * group, rows)
            total = heads * (rows + pieces * packing) * row_cycles
            return finish_cycles(heads * pieces, (task + packing) * row_cycles, total, cores)

        return sum(at(rows) / rows for rows in counts) * counts[-1]

    whole = parts(counts[-1] if isinstance(queries, int) else _OPEN_TASK_ROWS, group)
    return fastest(machine, smaller_blocks(whole, whole, machine.most_cores), cycles)


def _queries(problem: Problem) -> Index:
    return AttentionParts.of(problem).scoring.results[0].shape[-2]
