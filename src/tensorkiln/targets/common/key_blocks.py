"""Expresses attention as a softmax for each block of keys, and a merge of the blocks' results.

The heads that share keys and values become rows of one product, a token's heads side by side, so
each key and value is read once for all of them. A block that none of a band of tokens sees is not
read at all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.base.dtypes import UINT8
from tensorkiln.ir.expr import FALSE, TRUE, Expr, call, cast, const, guard, nonnegative, select
from tensorkiln.ir.index import Index, Shape, Var, ceil_div, variable
from tensorkiln.ir.tensor import (
    LARGEST,
    MAX,
    Indices,
    Tensor,
    compute,
    reduce,
    reduce_within,
)
from tensorkiln.targets.common.attention import AttentionParts
from tensorkiln.targets.common.attention_forms import (
    element_of,
    is_hidden,
    normalised,
    with_loads_of,
)
from tensorkiln.targets.common.extents import parts

BLOCK_KEYS = 64
"""A block's keys stay in the first-level cache. A cache that grows in place has such blocks too."""
_BAND_ROWS = 48
_LOWEST = float(np.finfo(np.float32).min)


class BlockStages(NamedTuple):
    """Names the stages, in the order in which they run."""

    seen: str = "seen"
    queries: str = "queries"
    keys: str = "keys"
    values: str = "values"
    score_sums: str = "score_sums"
    scores: str = "scores"
    logits: str = "logits"
    peak: str = "block_peak"
    weights: str = "block_weights"
    mass: str = "block_mass"
    mix_sums: str = "mix_sums"
    mixed: str = "mixed"
    blocks: str = "blocks"
    peaks: str = "peaks"
    top: str = "top"
    factors: str = "factors"
    total_mass: str = "total_mass"
    totals: str = "totals"


STAGES = BlockStages()


def band_tokens(group: int) -> int:
    """Counts the tokens of a band, which skip a block only together."""
    return parts(_BAND_ROWS, group)


@dataclass(frozen=True)
class KeyBlocks:
    """Builds the expression, for an attention in which `group` heads share keys and values."""

    parts: AttentionParts
    group: int

    @property
    def _shape(self) -> Shape:
        return self.parts.scoring.results[0].shape

    @property
    def _heads(self) -> Shape:
        """Gives the axes before the rows, with one position for each group."""
        batch = self._shape[:-2]
        return (*batch[:-1], batch[-1] // self.group) if batch else ()

    @property
    def _rows(self) -> Shape:
        return (*self._heads, self._shape[-2] * self.group)

    @property
    def _blocks(self) -> Index:
        return ceil_div(self._shape[-1], BLOCK_KEYS)

    def _head(self, heads: Indices, member: Index) -> Indices:
        return (*heads[:-1], heads[-1] * self.group + member) if heads else ()

    def _query(self, row: Indices) -> Indices:
        """Returns the position of a row among the heads and tokens of the model."""
        return (*self._head(row[:-1], row[-1] % self.group), row[-1] // self.group)

    def _row(self, query: Indices) -> Indices:
        *batch, token = query
        if not batch:
            return query
        return (*batch[:-1], batch[-1] // self.group, token * self.group + batch[-1] % self.group)

    def _shared(self, name: str, x: Tensor) -> Tensor:
        return compute(
            name,
            (*self._heads, *x.shape[-2:]),
            lambda i: element_of(x, (*self._head(i[:-2], 0), *i[-2:])),
        )

    def _logit(self, query: Indices, key: Index) -> Expr:
        return element_of(self.parts.softmax.operands[0], (*query, key))

    def _room(self, block: Index, offset: Index) -> Index:
        """Returns an index that is negative past the last key."""
        return self._shape[-1] - 1 - block * BLOCK_KEYS - offset

    def _scores(self) -> Tensor:
        q, k = self.parts.scoring.operands
        queries = compute(
            STAGES.queries,
            (*self._rows, q.shape[-1]),
            lambda i: element_of(q, (*self._query(i[:-1]), i[-1])),
        )
        keys, shape = self._shared(STAGES.keys, k), (*self._rows, self._shape[-1])
        sums = reduce(
            STAGES.score_sums,
            shape,
            q.shape[-1:],
            lambda i, d: queries[(*i[:-1], *d)] * keys[(*i[:-2], *d, i[-1])],
        )
        return compute(STAGES.scores, shape, lambda i: sums[i])

    def _logits(self) -> Tensor:
        """Defines whole blocks of logits, so that a softmax has no tails. The block comes first."""
        scores = self._scores()

        def logit(i: Indices) -> Expr:
            row, key = i[1:-1], i[0] * BLOCK_KEYS + i[-1]
            value = self._logit(self._query(row), key)
            value = with_loads_of(value, self.parts.scoring.results[0], scores[(*row, key)])
            padded = guard(nonnegative(self._room(i[0], i[-1])), value, -math.inf)
            return guard(nonnegative(self._room(i[0], BLOCK_KEYS - 1)), value, padded)

        return compute(STAGES.logits, (self._blocks, *self._rows, BLOCK_KEYS), logit)

    def _is_seen(self, block: Index, row: Indices) -> Expr:
        """Says whether any token of a row's band sees any key of a block."""
        (scores,), band = self.parts.scoring.results, band_tokens(self.group)
        *heads, member, token, key = (
            variable(f"x{axis}", extent)
            for axis, extent in enumerate((*self._heads, self.group, *self._shape[-2:]))
        )

        def hidden(heads: Indices, member: Index, token: Index, key: Index) -> Expr:
            return is_hidden(self._logit((*self._head(heads, member), token), key), scores)

        sample = hidden(tuple(x.value for x in heads), member.value, token.value, key.value)
        if sample is FALSE:
            return TRUE

        def span(axis: Var, extent: Index) -> Index:
            """Returns 1 for an axis along which the mask is the same, to search it only once."""
            return extent if axis in sample.variables else 1

        tokens = self._shape[-2]
        outer = [*(span(x, x.extent) for x in heads), span(token, ceil_div(tokens, band))]

        def term(i: Indices, k: Indices) -> Expr:
            return cast(
                ~hidden(i[:-2], k[0], i[-2] * band + k[1], i[-1] * BLOCK_KEYS + k[2]), UINT8
            )

        def limits(i: Indices, k: Indices) -> list[Index]:
            last = [tokens - 1 - i[-2] * band - k[1]] if token in sample.variables else []
            return [*last, self._room(i[-1], k[2])]

        extents = span(member, self.group), span(token, band), BLOCK_KEYS
        seen = reduce_within(STAGES.seen, (*outer, self._blocks), extents, term, limits, MAX)
        own = zip(outer, (*row[:-1], row[-1] // (band * self.group)), strict=True)
        return seen[(*(0 if extent == 1 else index for extent, index in own), block)] > 0

    def _block_results(self) -> Tensor:
        """Defines each block's mixed values, and after them its sum of weights and its peak.

        Those two are columns, so that one stage holds all that a task of one block writes.
        """
        logits, values = self._logits(), self._shared(STAGES.values, self.parts.mixing.operands[1])
        rows, width = logits.shape[:-1], values.shape[-1]
        peak = reduce(STAGES.peak, rows, [BLOCK_KEYS], lambda i, k: logits[(*i, *k)], LARGEST)

        def floored(i: Indices) -> Expr:
            """Returns a finite peak for a masked block, whose weights are then 0 and not NaN."""
            return call("larger", peak[i], _LOWEST)

        weights = compute(
            STAGES.weights, logits.shape, lambda i: call("decay", logits[i] - floored(i[:-1]))
        )
        mass = reduce(STAGES.mass, rows, [BLOCK_KEYS], lambda i, k: weights[(*i, *k)])
        sums = reduce_within(
            STAGES.mix_sums,
            (*rows, width),
            [BLOCK_KEYS],
            lambda i, k: (
                weights[(*i[:-1], *k)] * values[(*i[1:-2], i[0] * BLOCK_KEYS + k[0], i[-1])]
            ),
            lambda i, k: [self._room(i[0], k[0])],
        )
        mixed = compute(STAGES.mixed, sums.shape, lambda i: sums[i])

        def column(i: Indices) -> Expr:
            is_peak = nonnegative(i[-1] - width - 1)
            extra = select(is_peak, floored(i[:-1]), mass[i[:-1]])
            computed = guard(nonnegative(width - 1 - i[-1]), mixed[i], extra)
            unseen = select(is_peak, const(_LOWEST, logits.dtype), 0)
            return guard(self._is_seen(i[0], i[1:-1]), computed, unseen)

        return compute(STAGES.blocks, (*rows, width + 2), column)

    def result(self) -> Tensor:
        blocks, rows, count = self._block_results(), self._rows, [self._blocks]
        width = blocks.shape[-1] - 2
        peaks = compute(STAGES.peaks, blocks.shape[:-1], lambda i: blocks[(*i, width + 1)])
        top = reduce(STAGES.top, rows, count, lambda i, k: peaks[(*k, *i)], LARGEST)
        factors = compute(
            STAGES.factors, peaks.shape, lambda i: call("decay", peaks[i] - top[i[1:]])
        )

        def merged(i: Indices, k: Indices) -> Expr:
            return factors[(*k, *i[:-1])] * blocks[(*k, *i)]

        mass = reduce(STAGES.total_mass, rows, count, lambda i, k: merged((*i, width), k))
        totals = reduce(STAGES.totals, (*rows, width), count, merged)

        def element(i: Indices) -> Expr:
            row = self._row(i[:-1])
            return normalised(self.parts, i[:-1], totals[(*row, i[-1])], mass[row])

        return compute("attention", (*self._shape[:-1], width), element)
