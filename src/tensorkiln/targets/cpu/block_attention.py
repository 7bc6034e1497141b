"""Computes attention over a cache, a block of keys at a time, reading the cache where it lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index, product
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer, Version
from tensorkiln.targets.common.attention import AttentionParts, FusedAttention, as_one_expression
from tensorkiln.targets.common.attention_forms import heads_in_group, only_zeroes_rows
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.key_blocks import BLOCK_KEYS, STAGES, KeyBlocks, band_tokens
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.key_block_steps import KeyBlockSteps
from tensorkiln.targets.cpu.machine import Machine, Tile

_FEWEST_FIXED_KEYS = 256
_MOST_WIDTH = 512
_TILE_ROWS = 6


class BlockAttention(FusedAttention):
    name = "block_attention"

    def applies(self, problem: Problem) -> bool:
        """Takes float32 attention to open or many keys, if they are not the queries' tokens."""
        if not super().applies(problem):
            return False
        found = AttentionParts.of(problem)
        (scores,), (logits,) = found.scoring.results, found.softmax.operands
        *rows, keys = scores.shape
        return (
            scores.dtype is logits.dtype is FLOAT32
            and keys != rows[-1]
            and (not isinstance(keys, int) or keys >= _FEWEST_FIXED_KEYS)
            and all(
                isinstance(x.shape[-1], int) and x.shape[-1] <= _MOST_WIDTH for x in found.heads
            )
            and only_zeroes_rows(found)
        )

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        group = heads_in_group(AttentionParts.of(problem))
        return as_one_expression(problem, lambda found: KeyBlocks(found, group).result())

    def estimate(self, problem: Problem) -> float:
        """Weighs the merge against what whole rows would read again for each head, or repack."""
        found = AttentionParts.of(problem)
        is_in_blocks = any(layout.is_blocked for layout in problem.input_layouts)
        cycles = found.typical_terms / Machine.of(problem.target).lanes(FLOAT32)
        return cycles * (0.5 if is_in_blocks or heads_in_group(found) > 1 else 1.1)

    def default_decisions(self, problem: Problem) -> Decisions:
        return self._decisions(problem, by_block=_tokens(problem) == 1)

    def versions(self, problem: Problem) -> Sequence[Version]:
        return [Version(_tokens(problem), 1, self._decisions(problem, by_block=True))]

    def _decisions(self, problem: Problem, by_block: bool) -> Decisions:
        machine, found = Machine.of(problem.target), AttentionParts.of(problem)
        group, lanes = heads_in_group(found), machine.lanes(FLOAT32)
        rows = group if by_block else group * band_tokens(group)
        decisions = {"by_block": int(by_block), "prefetch": 1}
        for which, columns in _columns(found).items():
            vectors = parts(columns, lanes)
            tiles = [
                Tile(height, width)
                for height in range(1, min(rows, _TILE_ROWS) + 1)
                for width in _widths(vectors)
                if machine.holds(Tile(height, width))
            ]
            tile = min(tiles, key=lambda tile: machine.sweep_cycles(tile, rows, vectors))
            decisions |= {
                f"{which}_rows": tile.rows,
                f"{which}_vectors": tile.vectors,
                f"{which}_unroll": 1 if by_block or tile.rows * tile.vectors > 12 else 2,
            }
        return decisions

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, found = Machine.of(problem.target), AttentionParts.of(problem)
        rows = _tokens(problem) * heads_in_group(found)
        space: dict[str, Sequence[int]] = {"by_block": (0, 1), "prefetch": (0, 1)}
        for which, columns in _columns(found).items():
            space[f"{which}_rows"] = spaces.tile_heights(machine, rows, size)[:12]
            space[f"{which}_vectors"] = _widths(parts(columns, machine.lanes(FLOAT32)))
            space[f"{which}_unroll"] = (1, 2, 4)
        return space

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        machine, found = Machine.of(problem.target), AttentionParts.of(problem)
        *batch, tokens, keys = map(size, found.scoring.results[0].shape)
        group = heads_in_group(found)
        band = 1 if decisions["by_block"] else band_tokens(group)
        passes, rows = parts(tokens, band), group * max(min(band, tokens), 1)
        pieces = parts(keys, BLOCK_KEYS) if decisions["by_block"] else passes
        result = spaces.task_footprints(machine, max(size(product(batch)) // group * pieces, 1))
        for which, columns in _columns(found).items():
            tile = Tile(decisions[f"{which}_rows"], decisions[f"{which}_vectors"])
            unroll, vectors = decisions[f"{which}_unroll"], parts(columns, machine.lanes(FLOAT32))
            if tile.rows > group * band or not spaces.is_worth_trying(machine, tile, unroll):
                return None
            result |= spaces.tile_footprints(machine, tile, unroll, rows, vectors, f"{which}_")
        return result | {"weight_passes": passes}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        inline_all_but(s, STAGES)
        group = heads_in_group(AttentionParts.of(problem))
        KeyBlockSteps(s, Machine.of(problem.target), decisions, group).apply()


def _tokens(problem: Problem) -> Index:
    return AttentionParts.of(problem).scoring.results[0].shape[-2]


def _columns(found: AttentionParts) -> dict[str, int]:
    """Counts the columns of each product, for one block."""
    return {"score": BLOCK_KEYS, "mix": typical(found.mixing.results[0].shape[-1])}


def _widths(vectors: int) -> list[int]:
    """Lists the widths of tiles, which are those that divide a block."""
    return [width for width in (1, 2, 4) if width <= vectors]
