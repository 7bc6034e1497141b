"""Schedules the stages of attention by blocks of keys.

A task takes a band of tokens through every block, and merges their results itself. One token would
give too few such tasks, so its tasks are single blocks, and the merge follows them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.ir.expr import Guard, Load
from tensorkiln.ir.index import stride_of, variable
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import Substitution, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import offset_of
from tensorkiln.targets.common.algorithm import Decisions
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.key_blocks import BLOCK_KEYS, STAGES, band_tokens
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.cpu.elements import map_elements, map_inner
from tensorkiln.targets.cpu.gemm import matrix_panels
from tensorkiln.targets.cpu.machine import Machine
from tensorkiln.targets.cpu.tiles import accumulate_tile, store_tile

_RUN_VECTORS = 8
"""The vectors of a row that are copied or merged at once."""


@dataclass(frozen=True)
class KeyBlockSteps:
    """Takes the steps, for an attention in which `group` heads share keys and values."""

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
