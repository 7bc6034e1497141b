"""Expresses attention as one pass over blocks of keys, with a softmax that is rescaled as it goes.

Four lanes share each query. Each of them carries the running peak, its own part of the sum of
weights, and a quarter of the mixed values. Those are the parts of one tuple, whose reducer merges
two softmaxes by their peaks, so the scores of only one block exist at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.ir.expr import Expr, call, cast, choose, const, guard, in_range, nonnegative, select
from tensorkiln.ir.index import Index, Shape, ceil_div, minimum, round_up
from tensorkiln.ir.tensor import (
    LARGEST,
    SUM,
    Indices,
    Reducer,
    Tensor,
    compute,
    reduce,
    reduce_tuple,
)
from tensorkiln.targets.common.attention import AttentionParts
from tensorkiln.targets.common.attention_forms import element_of, normalised, with_loads_of
from tensorkiln.targets.gpu.forms import padded_extent
from tensorkiln.targets.gpu.fragments import PAIR, QUAD, in_type
from tensorkiln.targets.gpu.instructions import COLUMNS, ROWS, product_term

MOST_QUERIES = 128
"""In a block."""
_LOWEST = float(np.finfo(np.float32).min)


class RunningStages(NamedTuple):
    """Names the stages, in the order in which they run."""

    queries: str = "queries"
    keys: str = "keys"
    values: str = "values"
    scores: str = "scores"
    logits: str = "logits"
    lane_peak: str = "lane_peak"
    peak: str = "block_peak"
    weights: str = "block_weights"
    lane_mass: str = "lane_mass"
    operands: str = "rounded_weights"
    mixed: str = "mixed"
    running: str = "running"
    mass: str = "total_mass"


STAGES = RunningStages()


def _merge(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    peak = call("larger", a[0], b[0])
    first, second = (call("decay", each[0] - peak) for each in (a, b))
    return [peak, *(call("fma", x, first, y * second) for x, y in zip(a[1:], b[1:], strict=True))]


_SOFTMAXES = Reducer(
    "softmaxes",
    lambda types: [const(_LOWEST, types[0]), *(const(0, each) for each in types[1:])],
    _merge,
)


def _held(position: Index, member: Index) -> Index:
    """Returns the column of the sum that a lane of a quad holds at a position among its own."""
    return position // PAIR * COLUMNS + member * PAIR + position % PAIR


@dataclass(frozen=True)
class RunningSoftmax:
    """Builds the expression, for products in `dtype` and blocks of so many keys."""

    parts: AttentionParts
    dtype: DType
    block: int

    @property
    def _shape(self) -> Shape:
        return self.parts.scoring.results[0].shape

    @property
    def _rows(self) -> Shape:
        return (*self._shape[:-2], padded_extent(self._shape[-2], MOST_QUERIES))

    @property
    def _blocks(self) -> Index:
        return ceil_div(self._shape[-1], self.block)

    def _key_at(self, depth: Index) -> Index:
        """Returns the key at a position along the depth of the second product.

        A lane holds two neighbouring sums, but TF32 operands that are four apart. With the keys in
        this order the weights need not change lanes.
        """
        if self.dtype is not FLOAT32:
            return depth
        return depth // COLUMNS * COLUMNS + depth % QUAD * PAIR + depth // QUAD % PAIR

    def _padded(self, x: Tensor, at: Indices) -> Expr:
        is_inside = in_range(at[-2], x.shape[-2]) & in_range(at[-1], x.shape[-1])
        return guard(is_inside, element_of(in_type(x, self.dtype), at), 0)

    def _logits(self) -> Tensor:
        (q, k), heads, block = self.parts.scoring.operands, self._shape[:-2], self.block
        size = round_up(q.shape[-1], ROWS)
        queries = compute(STAGES.queries, (*self._rows, size), lambda i: self._padded(q, i))
        keys = compute(
            STAGES.keys,
            (self._blocks, *heads, block, size),
            lambda i: self._padded(k, (*i[1:-2], i[-1], i[0] * block + i[-2])),
        )
        scores = reduce(
            STAGES.scores,
            (self._blocks, *self._rows, block),
            [size],
            lambda i, d: product_term(queries[(*i[1:-1], *d)], keys[(*i[:-2], i[-1], *d)]),
        )

        def logit(i: Indices) -> Expr:
            """Reads the masks of the last query and key for the padding, to need no branch."""
            key, (last_query, last_key) = i[0] * block + i[-1], (n - 1 for n in self._shape[-2:])
            at = (*i[1:-2], minimum(i[-2], last_query), minimum(key, last_key))
            value = element_of(self.parts.softmax.operands[0], at)
            value = with_loads_of(value, self.parts.scoring.results[0], scores[i])
            return select(nonnegative(last_key - key), value, -math.inf)

        return compute(STAGES.logits, scores.shape, logit)

    def _running(self) -> tuple[Tensor, ...]:
        logits, v, block = self._logits(), self.parts.mixing.operands[1], self.block
        rows, width = logits.shape[:-1], round_up(v.shape[-1], ROWS)
        assert isinstance(width, int)

        def in_lane(name: str, x: Tensor, reducer: Reducer) -> Tensor:
            def term(i: Indices, k: Indices) -> Expr:
                return x[(*i[:-1], _held(k[0] * PAIR + k[1], i[-1]))]

            return reduce(name, (*rows, QUAD), (block // COLUMNS, PAIR), term, reducer)

        lane_peak = in_lane(STAGES.lane_peak, logits, LARGEST)
        peak = reduce(STAGES.peak, rows, [QUAD], lambda i, k: lane_peak[(*i, *k)], LARGEST)

        def floored(i: Indices) -> Expr:
            """Returns a finite peak for a masked block, whose weights are then 0 and not NaN."""
            return call("larger", peak[i], _LOWEST)

        weights = compute(
            STAGES.weights, logits.shape, lambda i: call("decay", logits[i] - floored(i[:-1]))
        )
        lane_mass = in_lane(STAGES.lane_mass, weights, SUM)
        operands = compute(
            STAGES.operands,
            logits.shape,
            lambda i: cast(weights[(*i[:-1], self._key_at(i[-1]))], self.dtype),
        )
        values = compute(
            STAGES.values,
            (*rows[:-1], width, block),
            lambda i: self._padded(v, (*i[1:-2], i[0] * block + self._key_at(i[-1]), i[-2])),
        )
        mixed = reduce(
            STAGES.mixed,
            (*rows, width),
            [block],
            lambda i, k: product_term(operands[(*i[:-1], *k)], values[(*i[:-2], i[-1], *k)]),
        )

        def of_block(i: Indices, k: Indices) -> list[Expr]:
            row = (*k, *i[:-1])
            own = (mixed[(*row, _held(n, i[-1]))] for n in range(width // QUAD))
            return [floored(row), lane_mass[(*k, *i)], *own]

        shape = (*self._rows, QUAD)
        return reduce_tuple(STAGES.running, shape, [self._blocks], of_block, _SOFTMAXES)

    def result(self) -> Tensor:
        _, lane_mass, *mixed = self._running()
        mass = reduce(STAGES.mass, self._rows, [QUAD], lambda i, k: lane_mass[(*i, *k)])

        def element(i: Indices) -> Expr:
            row, member = i[:-1], i[-1] // PAIR % QUAD
            position = i[-1] // COLUMNS * PAIR + i[-1] % PAIR
            total = choose(position, [x[(*row, member)] for x in mixed])
            return normalised(self.parts, row, total, mass[row])

        return compute("attention", self.parts.mixing.results[0].shape, element)
