"""Converts GroupQueryAttention to an update of the caches, and the attention that fuses.

Each row of the batch has its own number of cached tokens. That comes from `seqlens_k`, and not
from the past's shape, which may have room to spare.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_one_of, expect_rank
from tensorkiln.frontend.converters.attention import (
    by_head,
    for_each_query_head,
    heads_joined,
    scaled_scores,
    soft_capped,
)
from tensorkiln.frontend.converters.microsoft.attention import qkv_parts
from tensorkiln.frontend.converters.microsoft.common import extreme, microsoft, plus, refuse, sized
from tensorkiln.frontend.converters.microsoft.rotary import require_positions, rotated
from tensorkiln.frontend.converters.normalisation import rms_normalization
from tensorkiln.frontend.onnx_core import TensorProto
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, maximum, replaced


def _for_each_row(b: OnnxBuilder, counts: Value) -> Value:
    """Shapes a number for each row of the batch to broadcast against a cache or the scores."""
    return b.reshape(counts, (*counts.shape, 1, 1, 1))


def _resized(b: OnnxBuilder, x: Value, axis: int, extent: Index) -> Value:
    """Cuts an axis to `extent`, or fills it up with zeros."""
    if extent == x.shape[axis]:
        return x
    nothing = (0,) * x.rank
    after = replaced(nothing, axis, extent - x.shape[axis])
    return b.apply("pad", x, b.constant(0, x.dtype), before=nothing, after=after)


def _first_rows(b: OnnxBuilder, cache: Value, counts: Value) -> Value:
    """Zeroes all but a cache's first rows. Spare ones may hold NaN, which no mask would hide."""
    is_kept = b.apply("lt", b.positions(cache.shape[2], trailing=1), _for_each_row(b, counts))
    return b.apply("select", is_kept, cache, 0)


def _appended(b: OnnxBuilder, past: Value | None, new: Value, starts: Value, rows: Index) -> Value:
    """Returns a cache of so many rows: those of `past` before `starts`, then `new`, then zeros."""
    if past is None:
        return _resized(b, new, 2, rows)
    shape, kept = replaced(new.shape, 2, rows), extreme(b, "min", starts)
    return b.apply("append", past, new, starts, axis=2, shape=shape, kept=kept)


def _resident(b: OnnxBuilder, tokens: Value, capacity: Index, window: int) -> Value:
    """Counts the rows in use in a cache that, when it overflows, keeps only one window."""
    period = b.sizes([capacity - window + 1], ())
    refilled = b.apply("add", b.apply("rem", b.apply("sub", tokens, window), period), window)
    return b.apply("select", b.apply("le", tokens, capacity), tokens, refilled)


def _last_rows(b: OnnxBuilder, cache: Value, ends: Value, counts: Value, rows: Index) -> Value:
    """Returns a cache of so many rows, which starts with the `counts` that precede `ends`."""
    firsts = _for_each_row(b, b.apply("sub", ends, counts))
    sources = b.apply("add", firsts, b.positions(rows, trailing=1))
    sources = b.broadcast(
        b.apply("min", sources, cache.shape[2] - 1), replaced(cache.shape, 2, rows)
    )
    return _first_rows(b, b.apply("gather_elements", cache, sources, axis=2), counts)


@dataclass(frozen=True)
class _NewTokens:
    """Holds where the new tokens lie in the sequence of each row of the batch."""

    length: Index
    """The number of new tokens, with any padding."""
    total: Index
    is_first: Value
    """Whether the tokens are a first prompt, which may be padded and has no past."""
    starts: Value
    ends: Value
    """For each row, the position after its last token that is no padding."""

    @classmethod
    def of(cls, b: OnnxBuilder, q: Value, seqlens: Value, total_length: Value) -> _NewTokens:
        batch, _, length, _ = q.shape
        what = "total_sequence_length"
        (total,) = b.integers(b.scalar(total_length, what), what, least=0)
        b.require(at_least(total, length, f"{what} is ", total, " for ", length, " new tokens"))
        given = seqlens.size
        b.require(equal(given, batch, "seqlens_k has ", given, " lengths for a batch of ", batch))
        ends = b.apply("add", b.cast(b.reshape(seqlens, (batch,)), INT64), 1)
        is_first = b.apply("eq", b.sizes([total], ()), length)
        starts = b.apply("select", is_first, 0, b.apply("sub", ends, length))
        fewest, earliest = extreme(b, "min", ends), extreme(b, "min", starts)
        b.require(at_least(fewest, 1, "seqlens_k cannot hold ", fewest - 1))
        b.require(at_least(earliest, 0, "seqlens_k counts fewer than the ", length, " new tokens"))
        return cls(length, total, is_first, starts, ends)

    def require_room(self, b: OnnxBuilder, past: Index, present: Index) -> None:
        latest, most = extreme(b, "max", self.starts), extreme(b, "max", self.ends)
        b.require(at_least(past, latest, "seqlens_k needs ", latest, " past rows, not ", past))
        b.require(at_least(present, most, "seqlens_k needs ", most, " present rows, not ", present))

    def positions(self, b: OnnxBuilder, given: Value | None) -> Value:
        """Returns each token's position. A first prompt counts on from the first that is given."""
        counted, (batch,) = b.positions(self.length), self.starts.shape
        if given is None:
            return b.apply("add", b.reshape(self.starts, (batch, 1)), counted)
        given = sized(b, given, "position_ids", (batch, self.length))
        require_positions(b, given)
        first = b.slice(given, {0: (0, 1, 1), 1: (0, 1, 1)})
        return b.apply("select", self.is_first, b.apply("add", first, counted), given)


@dataclass(frozen=True, kw_only=True)
class _GroupedHeads:
    """Holds the attributes that say how to split, normalise and weigh the operands."""

    num_heads: int
    kv_num_heads: int
    scale: float
    """0 stands for the inverse root of the head size."""
    softcap: float
    smooth_softmax: int
    qk_norm_epsilon: float
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None

    def split(self, b: OnnxBuilder, q: Value, k: Value | None, v: Value | None) -> list[Value]:
        """Returns Q, K and V by head. Without a key, `q` holds all three side by side."""
        counts = self.num_heads, self.kv_num_heads, self.kv_num_heads
        expect_at_least(1, "num_heads and kv_num_heads", *counts)
        expect_rank(q, "query", 3)
        size = q.shape[2] // (self.num_heads if k else sum(counts))
        widths = tuple(count * size for count in counts)
        operands = [q, k, v] if k else qkv_parts(b, q, "the packed query", widths)
        return [
            by_head(b, sized(b, x, what, (*q.shape[:2], width)), what, count)
            for x, what, width, count in zip(
                filter(None, operands), ("query", "key", "value"), widths, counts, strict=True
            )
        ]

    def normalised(self, b: OnnxBuilder, x: Value, weight: Value, own: float | None) -> Value:
        epsilon = self.qk_norm_epsilon if own is None else own
        weight = sized(b, weight, "a norm's weight", x.shape[3:])
        stash = TensorProto.FLOAT
        return rms_normalization(b, x, weight, axis=-1, epsilon=epsilon, stash_type=stash)[0]

    def attended(
        self,
        b: OnnxBuilder,
        q: Value,
        caches: list[Value],
        visible: Callable[[Index], Value],
        bias: Value | None,
        sink: Value | None,
    ) -> Value:
        """Mixes the values of the keys that each query sees.

        A sink is one more key, whose logit is given and whose value is zero, so it still fuses.
        """
        rows = caches[0].shape[2]
        if sink:
            sink = b.reshape(sized(b, sink, "head_sink", q.shape[1:2]), (self.num_heads, 1, 1))
        elif self.smooth_softmax == 1:
            sink = b.constant(0, q.dtype)
        columns = rows + 1 if sink else rows
        keys, values = (
            for_each_query_head(b, _resized(b, x, 2, columns), what, q)
            for x, what in zip(caches, "KV", strict=True)
        )
        logits = soft_capped(b, scaled_scores(b, q, keys, self.scale or None), self.softcap)
        logits = plus(b, logits, bias and _resized(b, bias, 3, columns), "attention_bias")
        logits = b.apply("select", visible(columns), logits, -math.inf)
        if sink:
            logits = b.apply("select", b.apply("lt", b.positions(columns), rows), logits, sink)
        return heads_joined(b, b.apply("matmul", b.apply("softmax", logits, axes=(3,)), values))


def _visible(
    b: OnnxBuilder, q: Value, starts: Value, ends: Value, causal: int, window: int, keys: Index
) -> Value:
    """Tells the keys that each query sees, ready to broadcast against the scores.

    A query that is padding sees what its row's last token does, so none is left without a key.
    """
    key, stop = b.positions(keys), _for_each_row(b, ends)
    if causal:
        own = b.apply("add", _for_each_row(b, starts), b.positions(q.shape[2], trailing=1))
        stop = b.apply("min", b.apply("add", own, 1), stop)
    visible = b.apply("lt", key, stop)
    if window > 0:
        return b.apply("and", visible, b.apply("le", b.apply("sub", stop, window), key))
    return visible


def _expect_together(**operands: Value | None) -> None:
    if len({x is None for x in operands.values()}) > 1:
        raise ModelError(f"{' and '.join(operands)} go together")


@microsoft("GroupQueryAttention", passes_on=[_GroupedHeads])
def group_query_attention(
    b: OnnxBuilder,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    seqlens: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    causal: int,
    local_window_size: int,
    sliding_window_cache: int,
    do_rotary: int,
    rotary_interleaved: int,
    qk_output: int,
    k_quant_type: str,
    v_quant_type: str,
    kv_cache_bit_width: int,
    **attributes: Any,
) -> list[Value]:
    refuse(
        k_quant_type=k_quant_type.upper() != "NONE",
        v_quant_type=v_quant_type.upper() != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        qk_output=qk_output,
        output_qk=any(b.wanted_results[3:]),
    )
    _expect_together(key=k, value=v)
    _expect_together(past_key=past_k, past_value=past_v)
    _expect_together(q_norm_weight=q_norm, k_norm_weight=k_norm)
    expect_one_of(causal, "causal", 0, 1)
    expect_one_of(do_rotary, "do_rotary", 0, 1)
    expect_one_of(rotary_interleaved, "rotary_interleaved", 0, 1)
    expect_one_of(sliding_window_cache, "sliding_window_cache", 0, 1)
    if (window := local_window_size) != -1 and (window < 1 or not causal):
        raise ModelError(f"local_window_size cannot be {window} where causal is {causal}")

    # Evicting moves a whole window for each token. A cache that only grows moves nothing.
    evicts = sliding_window_cache and not b.has_private_caches
    heads = _GroupedHeads(**attributes)
    q, k, v = heads.split(b, q, k, v)
    step = _NewTokens.of(b, q, seqlens, total_length)
    if q_norm and k_norm:
        q = heads.normalised(b, q, q_norm, heads.q_norm_epsilon)
        k = heads.normalised(b, k, k_norm, heads.k_norm_epsilon)
    if do_rotary:
        if not (cos and sin):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = step.positions(b, position_ids)
        q, k = (rotated(b, x, positions, cos, sin, rotary_interleaved) for x in (q, k))

    capacity: Index = 0
    if past_k and past_v:
        expect_rank(past_k, "past_key", 4)
        if past_k.dtype is not q.dtype:
            raise ModelError(f"past_key is {past_k.dtype}, but query is {q.dtype}")
        capacity = past_k.shape[2]
        past_k = sized(b, past_k, "past_key", replaced(k.shape, 2, capacity))
        past_v = sized(b, past_v, "past_value", past_k.shape)
    starts, ends, rows = step.starts, step.ends, maximum(capacity, step.total)
    if evicts:
        refuse(**{"attention_bias with sliding_window_cache": bias})
        if window < 1:
            raise ModelError("sliding_window_cache needs a local_window_size")
        b.require(at_least(capacity, window, "a past of ", capacity, " rows cannot hold a window"))
        step.require_room(b, step.total, step.total)
        # Attention reads a longer cache, since the first new tokens see rows that the last evict.
        starts, rows = _resident(b, starts, capacity, window), capacity + step.length
        ends = b.apply("add", starts, b.apply("sub", ends, step.starts))
    else:
        step.require_room(b, capacity, rows)
    caches = [_appended(b, past, new, starts, rows) for past, new in ((past_k, k), (past_v, v))]

    if bias:
        expect_rank(bias, "attention_bias", 4)
        have, most = bias.shape[3], extreme(b, "max", ends)
        b.require(at_least(have, most, "attention_bias has ", have, " columns for ", most, " keys"))
    visible = partial(_visible, b, q, starts, ends, causal, window)
    y = heads.attended(b, q, caches, visible, bias, sink)
    if evicts:
        counts = _resident(b, step.ends, capacity, window)
        caches = [_last_rows(b, cache, ends, counts, capacity) for cache in caches]
    return [y, *caches]
