"""Converts Attention, QAttention and MultiHeadAttention to the form that fuses into one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_length, expect_rank
from tensorkiln.frontend.converters.attention import by_head, heads_joined, scaled_scores
from tensorkiln.frontend.converters.microsoft.common import microsoft, plus, refuse
from tensorkiln.frontend.converters.quantised import integer_product_as_float
from tensorkiln.frontend.converters.scan_loop import slice_at
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, Shape, maximum, total


@dataclass(frozen=True, kw_only=True)
class _Heads:
    """Holds the attributes that all three attention operators have."""

    num_heads: int
    scale: float
    """0 stands for the inverse root of the head size."""
    mask_filter_value: float
    """What padding adds to a score. It is finite, so a row of nothing but padding still attends."""
    unidirectional: int

    def split(self, b: OnnxBuilder, x: Value, what: str) -> Value:
        expect_at_least(1, "num_heads", self.num_heads)
        if x.rank != 4:
            expect_rank(x, what, 3)
        return by_head(b, x, what, self.num_heads)

    def attended(
        self,
        b: OnnxBuilder,
        operands: Sequence[Value],
        past: Sequence[Value],
        mask: Value | None,
        bias: Value | None,
    ) -> list[Value]:
        """Gives the output, all keys and values so far, and the logits."""
        q, k, v = (self.split(b, x, what) for x, what in zip(operands, "QKV", strict=True))
        if past:
            for each in past:
                expect_rank(each, "a past key or value", 4)
            k, v = (b.apply("concat", *pair, axis=2) for pair in zip(past, (k, v), strict=True))
        keys, values = (_for_batch(b, x, what, q.shape[0]) for x, what in ((k, "K"), (v, "V")))
        logits = plus(b, scaled_scores(b, q, keys, self.scale or None), bias, "attention_bias")
        if mask:
            nothing = b.constant(0, q.dtype)
            padding = b.apply(
                "select", _kept(b, mask, logits.shape), nothing, self.mask_filter_value
            )
            logits = plus(b, logits, padding, "the mask")
        if self.unidirectional and q.shape[2] != 1:
            queries, seen = q.shape[2], past[0].shape[2] if past else 0
            query = b.positions(queries, trailing=1)
            visible = b.apply("le", b.positions(k.shape[2]), b.apply("add", query, seen))
            if k.shape[2] != seen + queries:  # ONNX Runtime hides no key from the last query.
                visible = b.apply("or", visible, b.apply("eq", query, queries - 1))
            logits = b.apply("select", visible, logits, float(np.finfo(np.float32).min))
        mixed = b.apply("matmul", b.apply("softmax", logits, axes=(3,)), values)
        return [heads_joined(b, mixed), k, v, logits]


def _for_batch(b: OnnxBuilder, x: Value, what: str, batch: Index) -> Value:
    b.require(equal(x.shape[0], batch, f"{what} has a batch of ", x.shape[0], " but Q has ", batch))
    return b.reshape(x, (batch, *x.shape[1:]))


def _kept(b: OnnxBuilder, mask: Value, scores: Shape) -> Value:
    """Tells the keys that are no padding, ready to broadcast against the scores."""
    if mask.rank in (2, 3):
        rows = mask.shape[1] if mask.rank == 3 else 1
        return b.apply("lt", 0, b.reshape(mask, (mask.shape[0], 1, rows, mask.shape[-1])))
    if mask.rank != 1:
        raise ModelError(f"the mask must have rank 1, 2 or 3, but has shape {list(mask.shape)}")
    batch, count, key = scores[0], mask.size, b.cast(b.positions(scores[3]), mask.dtype)

    def bounds(source: Value, start: Index) -> Value:
        return b.reshape(b.slice(source, {0: (start, 1, batch)}), (batch, 1, 1, 1))

    # The longest form adds running totals for packed rows, which say nothing new.
    if count in (batch, 3 * batch + 2):
        return b.apply("lt", key, bounds(mask, 0))
    misfit = "the mask has ", count, " elements: not an end, or an end and a start, for ", batch
    b.require(at_least(count, batch, *misfit))
    b.require(at_least(2 * batch, count, *misfit))
    b.require(equal(count % maximum(batch, 1), 0, *misfit))
    both = b.apply("pad", mask, b.constant(0, mask.dtype), before=(0,), after=(2 * batch - count,))
    ends, starts = bounds(both, 0), bounds(both, batch)
    return b.apply("and", b.apply("le", starts, key), b.apply("lt", key, ends))


def qkv_parts(b: OnnxBuilder, x: Value | None, what: str, sizes: Shape) -> list[Value | None]:
    """Cuts the last axis into the columns of Q, K and V."""
    if x is None:
        return [None] * len(sizes)
    expect_rank(x, what, 1, or_more=True)
    have, want = x.shape[-1], total(sizes)
    b.require(equal(have, want, f"{what} has ", have, " columns, but Q, K and V have ", want))
    starts = accumulate(sizes, initial=0)
    return [b.slice(x, {x.rank - 1: (at, 1, n)}) for at, n in zip(starts, sizes, strict=False)]


def _self_attention(
    b: OnnxBuilder,
    heads: _Heads,
    projected: Callable[..., Value],
    columns: dict[str, Value | None],
    sizes: Shape,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
) -> list[Value]:
    """Calls `projected` with each of Q's, K's and V's share of `columns`.

    Three products leave each operand dense in memory, as it was before they were merged.
    """
    shares = zip(*(qkv_parts(b, x, what, sizes) for what, x in columns.items()), strict=True)
    operands, before = [projected(*share) for share in shares], []
    if past:
        expect_rank(past, "past", 5)
        b.require(equal(past.shape[0], 2, "the first axis of past must be 2, not ", past.shape[0]))
        before = [slice_at(b, past, 0, half) for half in range(2)]
    output, k, v, _ = heads.attended(b, operands, before, mask, attention_bias)
    if not any(b.wanted_results[1:]):
        return [output]
    return [output, b.apply("concat", *(b.reshape(x, (1, *x.shape)) for x in (k, v)), axis=0)]


def _thirds(x: Value, w: Value) -> Shape:
    expect_rank(x, "the input", 3)
    expect_rank(w, "the weight", 2)
    return (w.shape[1] // 3,) * 3


@microsoft("Attention", passes_on=[_Heads])
def attention(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    do_rotary: int,
    rotary_embedding_dim: int,
    past_present_share_buffer: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **heads: Any,
) -> list[Value]:
    refuse(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length,
    )
    thirds = _thirds(x, w)
    sizes = tuple(qkv_hidden_sizes or thirds)
    expect_length(sizes, "qkv_hidden_sizes", 3)
    expect_at_least(0, "qkv_hidden_sizes", *qkv_hidden_sizes)

    def projected(w: Value, bias: Value | None) -> Value:
        return plus(b, b.apply("matmul", x, w), bias)

    columns = {"the weight": w, "the bias": bias}
    return _self_attention(
        b, _Heads(**heads), projected, columns, sizes, mask, past, attention_bias
    )


@microsoft("QAttention", passes_on=[_Heads])
def qattention(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: int,
    past_present_share_buffer: int,
    **heads: Any,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = _thirds(x, w)
    x_scale, x_zero = (
        b.scalar(x_scale, "input_scale"),
        x_zero and b.scalar(x_zero, "its zero point"),
    )
    columns: dict[str, Value | None] = {"the weight": w, "the bias": bias}
    for what, given in (("weight_scale", w_scale), ("weight_zero_point", w_zero)):
        columns[what] = given and b.broadcast(b.reshape(given, (given.size,)), w.shape[1:])

    def projected(w: Value, bias: Value, w_scale: Value, w_zero: Value | None) -> Value:
        return plus(b, integer_product_as_float(b, x, w, x_scale, w_scale, x_zero, w_zero), bias)

    return _self_attention(b, _Heads(**heads), projected, columns, sizes, mask, past, None)


def _unpacked(b: OnnxBuilder, x: Value, what: str, count: int) -> list[Value]:
    """Takes apart operands that are interleaved as (batch, position, head, operand, feature)."""
    expect_rank(x, what, 5)
    batch, length, heads, found, features = x.shape
    b.require(equal(found, count, f"{what} packs ", found, f" operands, not {count}"))
    shape = batch, length, heads * features
    return [b.reshape(slice_at(b, x, 3, number), shape) for number in range(count)]


@microsoft("MultiHeadAttention", passes_on=[_Heads])
def multi_head_attention(
    b: OnnxBuilder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    **heads: Any,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if (past_k is None) != (past_v is None):
        raise ModelError("past_key and past_value go together")
    if k and v:
        operands = [q, k, v]
    elif k:
        operands = [q, *_unpacked(b, k, "a key without a value", 2)]
    elif v:
        raise ModelError("it has a value but no key")
    else:
        operands = _unpacked(b, q, "a query without a key", 3)
    expect_rank(operands[0], "query", 3)
    for x in operands[1:]:
        expect_rank(x, "a key or value", 3, or_more=True)
    sizes = tuple(x.shape[1] * x.shape[3] if x.rank == 4 else x.shape[-1] for x in operands)
    # Keys and values that are already split into heads come from a cache, and have their bias.
    operands = [
        x if x.rank == 4 else plus(b, x, part)
        for x, part in zip(operands, qkv_parts(b, bias, "the bias", sizes), strict=True)
    ]
    past = [past_k, past_v] if past_k and past_v else []
    return _Heads(**heads).attended(b, operands, past, mask, attention_bias)
