"""Computes attention over a cache, a block of keys at a time, reading the cache where it lies.

A task takes a band of tokens through every block, and merges their results itself. One token would
give too few such tasks, so its tasks are single blocks, and the merge follows them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression, Step
from tensorkiln.ir.expr import Guard, Load
from tensorkiln.ir.index import Index, product, stride_of, variable
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import Substitution, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import offset_of
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer, Version
from tensorkiln.targets.common.attention import AttentionParts, FusedAttention
from tensorkiln.targets.common.attention_forms import heads_in_group, zeroing_of
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.key_blocks import BLOCK_KEYS, STAGES, KeyBlocks, band_tokens
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.elements import map_elements, map_inner
from tensorkiln.targets.cpu.gemm import matrix_panels
from tensorkiln.targets.cpu.machine import Machine, Tile
from tensorkiln.targets.cpu.tiles import accumulate_tile, store_tile

_FEWEST_FIXED_KEYS = 256
_MOST_WIDTH = 512
_TILE_ROWS = 6
_RUN_VECTORS = 8
"""The vectors of a row that are copied or merged at once."""


class BlockAttention(FusedAttention):
    name = "block_attention"

    def applies(self, problem: Problem) -> bool:
        """Takes float32 attention to open or many keys, if they are not the queries' tokens."""
        if not super().applies(problem):
            return False
        found = AttentionParts.of(problem)
        (scores,), (logits,) = found.scoring.results, found.softmax.operands
        *rows, keys = scores.shape
        sizes = found.scoring.operands[0].shape[-1], found.mixing.results[0].shape[-1]
        position = tuple(variable(f"i{axis}", extent).value for axis, extent in enumerate(rows))
        return (
            scores.dtype is logits.dtype is FLOAT32
            and keys != rows[-1]
            and (not isinstance(keys, int) or keys >= _FEWEST_FIXED_KEYS)
            and all(isinstance(size, int) and size <= _MOST_WIDTH for size in sizes)
            and zeroing_of(found, position) is not None
        )

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        reference, steps = AttentionParts.of(problem), list[Step]()

        def recorded(like: Step, *operands: Tensor) -> Tensor:
            result = like.op.compute(*operands, **like.attributes)
            assert isinstance(result, Tensor)
            steps.append(replace(like, operands=operands, results=(result,)))
            return result

        def matmul(a: Tensor, b: Tensor) -> Tensor:
            """Leaves the first product as it is. The second stands for all three parts."""
            if not steps:
                return recorded(reference.scoring, a, b)
            recorded(reference.mixing, a, b)
            return KeyBlocks(AttentionParts(*steps), heads_in_group(reference)).result()

        return {"matmul": matmul, "softmax": lambda x, axes: recorded(reference.softmax, x)}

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
        _BlockSchedule(s, Machine.of(problem.target), decisions, group).apply()


@dataclass(frozen=True)
class _BlockSchedule:
    s: Schedule
    machine: Machine
    decisions: Decisions
    group: int

    @property
    def lanes(self) -> int:
        return self.machine.lanes(FLOAT32)

    def apply(self) -> None:
        s, by_block = self.s, self.decisions["by_block"]
        *heads, tokens, columns = s.nest(s.outputs[0].name).loops
        members = []
        if heads:
            heads[-1], member = step.split(s, heads[-1], self.group)
            members.append(member)
        if by_block:
            step.reorder(s, [tokens, *heads, *members, columns])
            home, merging, row = tokens, [tokens, *heads][-1], [tokens, *members][-1]
        else:
            bands, tokens = step.split(s, tokens, band_tokens(self.group))
            step.reorder(s, [*heads, bands, tokens, *members, columns])
            home = merging = self._share_out([*heads, bands])
            row = [tokens, *members][-1]
        self._merge(merging, row, columns)

        step.compute_at(s, STAGES.blocks, home)
        self._in_vectors(STAGES.blocks)
        *outer, _, columns = s.nest(STAGES.blocks).loops
        if all(read.spacing == 1 for read in _BlockRead.all_of(s, STAGES.keys)):
            outer = [*outer[1:], outer[0]]  # Tasks follow each other as their keys do in memory.
            step.reorder(s, outer)
        block = self._share_out(outer) if by_block else step.fuse(s, outer)
        self._unrolled_vectors(columns)
        mixing = self._product(STAGES.mixed, STAGES.mix_sums, "mix", block)
        self._softmax(block)
        scoring = self._product(STAGES.scores, STAGES.score_sums, "score", block)
        self._queries(home)
        # Each product asks for what the other reads next, so that memory is never idle.
        for name, loop, ahead in ((STAGES.keys, mixing, 1), (STAGES.values, scoring, 0)):
            for read in _BlockRead.all_of(s, name):
                self._prefetch(read, block, loop, ahead)
            self._operand(name, block)
        if STAGES.seen in s.nests:
            step.unswitch(s, block)
            keys = s.nest(STAGES.seen).reduce_roots[-1]
            step.partition(s, s.nest(STAGES.seen).spatial_roots[-1])
            step.vectorise(s, keys)

    def _share_out(self, loops: Sequence[str]) -> str:
        task = step.fuse(self.s, loops)
        if self.machine.is_threaded:
            step.parallel(self.s, task)
        return task

    def _in_vectors(self, name: str) -> None:
        """Pads a stage's rows to whole vectors, which keeps them aligned."""
        rank = len(self.s.nest(name).axes)
        step.transform_layout(self.s, name, str(Layout.plain(rank).blocked(rank - 1, self.lanes)))

    def _unrolled_vectors(self, loop: str) -> None:
        vectors, lane = step.split(self.s, loop, self.lanes)
        step.unroll(self.s, vectors)
        step.vectorise(self.s, lane)

    def _merge(self, merging: str, row: str, columns: str) -> None:
        """Schedules the factors of the blocks in vectors of rows, and the sums a row at a time."""
        s = self.s
        panel, columns = step.split(s, columns, _RUN_VECTORS * self.lanes, "peel")
        self._unrolled_vectors(columns)
        for name, loop in ((STAGES.totals, panel), (STAGES.total_mass, row)):
            step.compute_at(s, name, loop)
            step.store_at(s, name, scope="local")
        self._in_vectors(STAGES.totals)
        columns = s.nest(STAGES.totals).spatial_roots[-1]
        arrange(s, STAGES.totals, [columns])
        self._unrolled_vectors(columns)
        for name in (STAGES.factors, STAGES.top, STAGES.peaks):
            step.compute_at(s, name, merging)
            self._in_vectors(name)
        for name in (STAGES.factors, STAGES.top):
            _, lane = step.split(s, s.nest(name).spatial_roots[-1], self.lanes)
            arrange(s, name, [lane])
            step.vectorise(s, lane)

    def _queries(self, home: str) -> None:
        """Copies a task's rows, in loops from which heads and halves follow without a division."""
        s, name = self.s, STAGES.queries
        step.compute_at(s, name, home)
        self._whole_band(name)
        *_, rows, columns = s.nest(name).loops
        step.split(s, rows, self.group)
        self._unrolled_vectors(step.split(s, columns, _RUN_VECTORS * self.lanes, "peel")[1])

    def _softmax(self, block: str) -> None:
        """Schedules each phase over all of a task's rows, whose long chains then overlap."""
        s = self.s
        for name in (STAGES.mass, STAGES.weights, STAGES.peak, STAGES.logits):
            if s.nest(name).reducer:
                self._across_block(name, block)
                continue
            step.compute_at(s, name, block)
            self._unrolled_vectors(s.nest(name).loops[-1])
        logits = s.nest(STAGES.logits)
        (value,) = logits.values
        if isinstance(value, Guard) and logits.axes[-1] not in value.operands[0].variables:
            step.unswitch(s, logits.loops[0])  # Only the last block tests for its end.
        self._whole_band(STAGES.weights)

    def _whole_band(self, name: str) -> None:
        """States the rows that a product reads, which its peeled tiles only give in a long form."""
        rank = len(self.s.nest(name).axes)
        tokens = 1 if self.decisions["by_block"] else band_tokens(self.group)
        step.widen(self.s, name, [*[1] * (rank - 2), tokens * self.group, 1])

    def _across_block(self, name: str, block: str) -> None:
        """Reduces a row's vectors to one, and then that one's lanes."""
        s = self.s
        partial = step.split_reduction(s, s.nest(name).reduce_roots[0], self.lanes, keep="inner")
        step.compute_at(s, name, block)
        map_inner(s, self.machine, name, partial)
        step.unroll(s, s.nest(partial).reduce_roots[0])

    def _product(self, result: str, sums: str, which: str, block: str) -> str:
        """Schedules a product for one block, and returns the loop over a tile's terms."""
        s, decisions = self.s, self.decisions
        step.compute_at(s, result, block)
        self._in_vectors(result)
        *_, rows, columns = s.nest(result).loops
        tiles, row = step.split(s, rows, decisions[f"{which}_rows"], "peel")
        panel, column = step.split(s, columns, decisions[f"{which}_vectors"] * self.lanes, "peel")
        arrange(s, result, [panel, tiles, row, column])
        store_tile(s, row, column, self.lanes)
        return accumulate_tile(s, sums, tiles, self.lanes, decisions[f"{which}_unroll"])

    def _operand(self, name: str, block: str) -> None:
        """Reads keys or values in place where that is fast, and else from a copy in blocks."""
        s, by_block = self.s, self.decisions["by_block"]
        nest = s.nest(name)
        reads = _BlockRead.all_of(s, name)
        if by_block:
            is_ready = all(read.is_in_vectors for read in reads)
        else:
            is_ready = isinstance(nest.values[0], Load) and reads[0].is_in_vectors
            is_ready = is_ready and reads[0].is_dense
        if is_ready:
            step.inline(s, name)
            return
        if by_block:
            step.compute_at(s, name, block)
        if name == STAGES.keys:
            step.transform_layout(s, name, str(matrix_panels(nest.outputs[0], BLOCK_KEYS)))
        map_elements(s, self.machine, name, threaded=not by_block)

    def _prefetch(self, read: _BlockRead, block: str, loop: str, blocks_ahead: int) -> None:
        if self.decisions["prefetch"] and read.is_dense:
            distance = blocks_ahead * (1 if self.decisions["by_block"] else read.spacing)
            step.prefetch(self.s, read.tensor.name, block, loop, distance, length=read.length)


class _BlockRead(NamedTuple):
    """Describes how one block of keys or values lies in an input."""

    tensor: Tensor
    length: int
    is_in_vectors: bool
    """Whether a product's vectors are plain loads or broadcasts."""
    is_dense: bool
    spacing: int
    """How many blocks' memory lies from one to the next of its head, in a batch of one."""

    @classmethod
    def all_of(cls, s: Schedule, name: str) -> list[_BlockRead]:
        nest = s.nest(name)
        features, keys = nest.axes[-2:] if name == STAGES.keys else nest.axes[:-3:-1]
        block, key = variable("block", keys.extent), variable("key", BLOCK_KEYS)
        place = Substitution({keys: block * BLOCK_KEYS + key})
        size, found = typical(features.extent), []
        for load in nest.loads:
            offset = place(offset_of(s, load))
            by_key, by_feature, by_block = (stride_of(offset, x) for x in (key, features, block))
            is_in_vectors = (by_key if name == STAGES.keys else by_feature) in (0, 1)
            is_dense = (by_key, by_feature) in ((1, BLOCK_KEYS), (size, 1))
            apart = substitute(by_block, dict.fromkeys(variables_of(by_block), 1))
            spacing = max(apart // (size * BLOCK_KEYS), 1) if isinstance(apart, int) else 1
            found.append(cls(load.tensor, size * BLOCK_KEYS, is_in_vectors, is_dense, spacing))
        return found


def _tokens(problem: Problem) -> Index:
    return AttentionParts.of(problem).scoring.results[0].shape[-2]


def _columns(found: AttentionParts) -> dict[str, int]:
    """Counts the columns of each product, for one block."""
    return {"score": BLOCK_KEYS, "mix": typical(found.mixing.results[0].shape[-1])}


def _widths(vectors: int) -> list[int]:
    """Lists the widths of tiles, which are those that divide a block."""
    return [width for width in (1, 2, 4) if width <= vectors]
