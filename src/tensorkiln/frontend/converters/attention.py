"""Converts Attention to the form that fuses into one kernel.

That form is product, elementwise, softmax, product.
"""

from __future__ import annotations

import math
from functools import partial, reduce

from tensorkiln.base.dtypes import BOOL, FLOAT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_one_of, expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import float_type
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, Shape
from tensorkiln.ir.scalar_ops import working_type

_HEADS_FIRST = (0, 2, 1, 3)


def by_head(b: OnnxBuilder, x: Value, what: str, heads: int | None) -> Value:
    """Returns `x` as (batch, head, position, feature)."""
    if x.rank == 4:
        if heads is not None:
            b.require(equal(x.shape[1], heads, f"{what} has ", x.shape[1], f" heads, not {heads}"))
        return x
    if heads is None or heads < 1:
        raise ModelError("inputs of rank 3 need a positive q_num_heads and kv_num_heads")
    batch, length, hidden = x.shape
    b.require(equal(hidden % heads, 0, f"{what} has ", hidden, f" features for {heads} heads"))
    return b.transpose(b.reshape(x, (batch, length, heads, hidden // heads)), _HEADS_FIRST)


def heads_joined(b: OnnxBuilder, x: Value) -> Value:
    batch, heads, length, features = x.shape
    return b.reshape(b.transpose(x, _HEADS_FIRST), (batch, length, heads * features))


def scaled_scores(b: OnnxBuilder, queries: Value, keys: Value, scale: float | None) -> Value:
    """Multiplies queries by keys and by a scale, by default the inverse root of the head size."""
    if scale is None:
        features = b.cast(b.sizes(queries.shape[3:], ()), FLOAT64)
        factor = b.cast(b.apply("div", 1, b.apply("sqrt", features)), queries.dtype)
    else:
        factor = b.constant(scale, queries.dtype)
    return b.apply("mul", b.apply("matmul", queries, b.transpose(keys, (0, 1, 3, 2))), factor)


def soft_capped(b: OnnxBuilder, scores: Value, cap: float) -> Value:
    """Squeezes the scores smoothly to within `cap` of zero, if that is positive."""
    return b.scaled(b.apply("tanh", b.apply("div", scores, cap)), cap) if cap > 0 else scores


def for_each_query_head(b: OnnxBuilder, x: Value, what: str, queries: Value) -> Value:
    """Repeats each head for the group that shares it. That is only addressing."""
    (batch, own, *rest), (wanted, heads) = x.shape, queries.shape[:2]
    b.require(equal(batch, wanted, f"{what} has a batch of ", batch, " but Q has ", wanted))
    if own != heads:
        own, heads = b.fixed_shape((own, heads), "the numbers of heads")
        if own < 1 or heads % own:
            raise ModelError(f"{heads} query heads cannot share the {own} of {what}")
        x = b.broadcast(b.reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return b.reshape(x, (wanted, heads, *rest))


def _mask_bias(b: OnnxBuilder, mask: Value, scores: Value, pads_one: bool) -> Value:
    expect_rank(mask, "attn_mask", 1, or_more=True)
    if mask.dtype is BOOL:
        mask = b.apply("select", mask, b.constant(0, scores.dtype), -math.inf)
    mask, given, keys = b.cast(mask, scores.dtype), mask.shape[-1], scores.shape[-1]
    if given != keys and (pads_one or (isinstance(given, int) and given != 1)):
        b.require(at_least(keys, given, "attn_mask has ", given, " columns for ", keys, " keys"))
        nothing, fill = (0,) * mask.rank, b.constant(-math.inf, mask.dtype)
        mask = b.apply("pad", mask, fill, before=nothing, after=(*nothing[1:], keys - given))
    return b.fitted(mask, scores.shape, "attn_mask")


def _visible(
    b: OnnxBuilder, shape: Shape, past: Index, lengths: Value | None, left: int, right: int
) -> list[Value]:
    """Lists the conditions on positions for a query to see a key. A negative reach has no bound."""
    batch, _, queries, keys = shape
    conditions, key, offset = [], b.positions(keys), b.sizes([past], ())
    if lengths:
        expect_rank(lengths, "nonpad_kv_seqlen", 1)
        b.require(equal(lengths.size, batch, "there are ", lengths.size, " lengths for ", batch))
        lengths = b.reshape(lengths, (batch, 1, 1, 1))
        conditions.append(b.apply("lt", key, lengths))
        offset = b.apply("sub", lengths, queries)
    if max(left, right) >= 0:
        ahead = b.apply("sub", key, b.apply("add", b.positions(queries, trailing=1), offset))
        conditions += [b.apply("le", -left, ahead)] if left >= 0 else []
        conditions += [b.apply("le", ahead, right)] if right >= 0 else []
    return conditions


def _softmax(b: OnnxBuilder, logits: Value, precision: int | None) -> Value:
    dtype = logits.dtype if precision is None else float_type(precision, "softmax_precision")
    weights = b.apply("softmax", b.cast(b.cast(logits, dtype), working_type(dtype)), axes=(3,))
    return b.cast(b.cast(weights, dtype), logits.dtype)


def _attention(
    opset: int,
    b: OnnxBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    expect_one_of(qk_matmul_output_mode, "qk_matmul_output_mode", 0, 1, 2, 3)
    expect_at_least(-1, "a window size", left_window_size, right_window_size)
    if {q.rank, k.rank, v.rank} not in ({3}, {4}):
        raise ModelError("Q, K and V must all have rank 3, or all rank 4")
    if (past_k is None) != (past_v is None) or (past_k and lengths):
        raise ModelError("past_key and past_value go together, and without nonpad_kv_seqlen")
    queries = by_head(b, q, "Q", q_num_heads)
    k, v = by_head(b, k, "K", kv_num_heads), by_head(b, v, "V", kv_num_heads)
    if past_k and past_v:
        expect_rank(past_k, "past_key", 4)
        expect_rank(past_v, "past_value", 4)
        k, v = b.apply("concat", past_k, k, axis=2), b.apply("concat", past_v, v, axis=2)

    scores = scaled_scores(b, queries, for_each_query_head(b, k, "K", queries), scale)
    capped = soft_capped(b, scores, softcap)

    biases = [_mask_bias(b, mask, scores, pads_one=opset >= 24)] if mask else []
    past, right = past_k.shape[2] if past_k else 0, 0 if is_causal else right_window_size
    if conditions := _visible(b, scores.shape, past, lengths, left_window_size, right):
        visible = reduce(partial(b.apply, "and"), conditions)
        biases.append(b.apply("select", visible, b.constant(0, q.dtype), -math.inf))
    bias = reduce(partial(b.apply, "add"), biases) if biases else None
    logits = b.apply("add", capped, bias) if bias else capped
    weights = _softmax(b, logits, softmax_precision)
    if bias and (mask or lengths or left_window_size >= 0):
        is_blind = b.apply("eq", b.reduce("max", bias, [bias.rank - 1]), -math.inf)
        weights = b.apply("select", is_blind, 0, weights)

    y = b.apply("matmul", weights, b.cast(for_each_query_head(b, v, "V", queries), q.dtype))
    if q.rank == 3:
        y = heads_joined(b, y)
    return [y, k, v, (scores, capped, logits, weights)[qk_matmul_output_mode]]


# From opset 24, a mask of one column is padded like any other short one, and no longer broadcast.
ATTENTION = [converter("Attention", since=x)(partial(_attention, x)) for x in (23, 24)]
