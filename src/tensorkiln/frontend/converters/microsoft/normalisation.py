"""Converts normalisations, with the sums and the embeddings before them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tensorkiln.base.dtypes import FLOAT32, INT32
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_one_of, expect_rank
from tensorkiln.frontend.converters.microsoft.activation import silu
from tensorkiln.frontend.converters.microsoft.common import (
    as_channels_first,
    as_channels_last,
    microsoft,
    plus,
)
from tensorkiln.frontend.converters.normalisation import (
    group_normalization,
    layer_normalization,
    rms_normalization,
)
from tensorkiln.frontend.converters.quantised import dequantised
from tensorkiln.frontend.onnx_core import TensorProto
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least

_layer_norm = partial(layer_normalization, axis=-1, stash_type=TensorProto.FLOAT)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float,
) -> list[Value]:
    x = plus(b, plus(b, x, bias), skip, "skip")
    return [*_layer_norm(b, x, scale, shift, epsilon=epsilon), x]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float,
) -> list[Value]:
    """Converts SkipSimplifiedLayerNormalization, which subtracts no mean, and so gives 0 as one."""
    x = plus(b, plus(b, x, bias), skip, "skip")
    y, inverse = rms_normalization(
        b, x, scale, axis=-1, epsilon=epsilon, stash_type=TensorProto.FLOAT
    )
    return [y, b.full(0, inverse.shape, FLOAT32), inverse, x]


@microsoft("GroupNorm")
@microsoft("SkipGroupNorm")
def group_norm(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int,
    epsilon: float,
) -> list[Value]:
    expect_one_of(activation, "activation", 0, 1)
    x = as_channels_first(b, x, channels_last)
    pixels = (1,) * (x.rank - 2)
    if skip and skip.rank == 2:
        skip = b.reshape(skip, skip.shape + pixels)
    elif skip:
        skip = as_channels_first(b, skip, channels_last)
    x = plus(b, plus(b, x, bias and b.reshape(bias, (bias.size, *pixels))), skip, "skip")
    y = group_normalization(
        b, x, scale, shift, epsilon=epsilon, num_groups=groups, stash_type=TensorProto.FLOAT
    )
    return [as_channels_last(b, z, channels_last) for z in (silu(b, y) if activation else y, x)]


def _embeddings(
    b: OnnxBuilder,
    ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    tables: Sequence[Value | None],
    decoded: Callable[[int, Value], Value],
) -> Value:
    """Sums rows of the tables of words, positions and segments. `decoded` gets a table's number."""
    expect_rank(ids, "input_ids", 2)
    if (segment_ids is None) != (tables[2] is None):
        raise ModelError("segment_ids and segment_embedding go together")
    terms: list[Value] = []
    kinds = zip(("word", "position", "segment"), (ids, position_ids, segment_ids), strict=True)
    for number, (kind, chosen) in enumerate(kinds):
        if (table := tables[number]) is None:
            continue
        expect_rank(table, f"{kind}_embedding", 2)
        if chosen:
            rows = b.apply("gather", table, b.fitted(chosen, ids.shape, f"{kind}_ids"), axis=0)
        else:
            most, length = table.shape[0], ids.shape[1]
            b.require(at_least(most, length, length, " tokens pass the ", most, " positions"))
            rows = b.slice(table, {0: (0, 1, length)})
        terms.append(decoded(number, rows))
    return reduce(lambda x, y: plus(b, x, y, "an embedding"), terms)


def _lengths(b: OnnxBuilder, mask: Value | None, ids: Value) -> Value:
    if mask is None:
        return b.full(0, ids.shape[:1], INT32)
    ones = b.cast(b.apply("eq", b.broadcast(mask, ids.shape), 1), INT32)
    return b.reshape(b.reduce("add", ones, [1]), ids.shape[:1])


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    b: OnnxBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float,
    mask_index_type: int,
) -> list[Value]:
    """Converts EmbedLayerNormalization.

    `mask_index_type` only says whether the lengths are meant to be read.
    """
    expect_one_of(mask_index_type, "mask_index_type", 0, 1)
    tables = words, positions, segments
    summed = _embeddings(b, ids, segment_ids, position_ids, tables, lambda _, rows: rows)
    return [
        _layer_norm(b, summed, scale, shift, epsilon=epsilon)[0],
        _lengths(b, mask, ids),
        summed,
    ]


@microsoft("QEmbedLayerNormalization")
def qembed_layer_normalization(
    b: OnnxBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float,
) -> list[Value]:
    """Converts QEmbedLayerNormalization.

    The parameters are the scales of the three tables, gamma and beta, then their zero points.
    """

    def decoded(number: int, codes: Value) -> Value:
        step, zero = parameters[number::5]
        if step is None or zero is None:
            raise ModelError("segment_embedding needs its scale and its zero point")
        return dequantised(b, codes, b.scalar(step, "a scale"), b.scalar(zero, "a zero point"))

    summed = _embeddings(b, ids, segment_ids, None, (words, positions, segments), decoded)
    normalised = _layer_norm(b, summed, decoded(3, scale), decoded(4, shift), epsilon=epsilon)[0]
    return [normalised, _lengths(b, mask, ids)]
