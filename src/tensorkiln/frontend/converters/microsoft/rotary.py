"""Converts RotaryEmbedding, whose rotation GroupQueryAttention also applies."""

from __future__ import annotations

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_one_of, expect_rank
from tensorkiln.frontend.converters.attention import by_head, heads_joined
from tensorkiln.frontend.converters.microsoft.common import extreme, microsoft, refuse, sized
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal


def rotated(
    b: OnnxBuilder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int
) -> Value:
    """Turns pairs of features by the angles in the caches' rows at `positions`.

    `x` is (batch, head, position, feature), and `positions` is (batch or 1, position). Features
    past twice the caches' width are left as they are.
    """
    expect_rank(cos, "cos_cache", 2)
    *lead, size = x.shape
    width, sin = cos.shape[1], sized(b, sin, "sin_cache", cos.shape)
    b.require(at_least(size, 2 * width, "cos_cache turns ", 2 * width, " features of ", size))
    rows = b.reshape(positions, (positions.shape[0], 1, positions.shape[1]))
    cos, sin = (b.apply("gather", cache, rows, axis=0) for cache in (cos, sin))

    # Each feature becomes itself times a cosine, plus its partner times a signed sine. That joins
    # nothing but the tables, which all layers share, so it fuses into whatever reads it.
    axis, pairs = (4, (width, 2)) if interleaved else (3, (2, width))

    def for_both(first: Value, second: Value) -> Value:
        if not interleaved:
            return b.apply("concat", first, second, axis=3)
        columns = (b.reshape(table, (*table.shape, 1)) for table in (first, second))
        return b.reshape(b.apply("concat", *columns, axis=4), (*first.shape[:3], 2 * width))

    own = b.slice(x, {3: (0, 1, 2 * width)})
    partners = b.reshape(b.slice(b.reshape(own, (*lead, *pairs)), {axis: (1, -1, 2)}), own.shape)
    cos, sin = for_both(cos, cos), for_both(b.apply("neg", sin), sin)
    turned = b.apply("add", b.apply("mul", own, cos), b.apply("mul", partners, sin))
    if size == 2 * width:
        return turned
    return b.apply("concat", turned, b.slice(x, {3: (2 * width, 1, size - 2 * width)}), axis=3)


def require_positions(b: OnnxBuilder, positions: Value) -> None:
    """Requires that no position is negative, since `gather` would count that from the end."""
    least = extreme(b, "min", positions)
    b.require(at_least(least, 0, "position_ids cannot hold ", least))


@microsoft("RotaryEmbedding")
def rotary_embedding(
    b: OnnxBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
    is_packed_batching: int,
    scale: float,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    expect_one_of(interleaved, "interleaved", 0, 1)
    expect_at_least(0, "num_heads and rotary_embedding_dim", num_heads, rotary_embedding_dim)
    expect_rank(cos, "cos_cache", 2)
    if x.rank != 4:
        expect_rank(x, "the input", 3)
    if rotary_embedding_dim and not num_heads:
        raise ModelError("rotary_embedding_dim needs num_heads")
    turned = 2 * cos.shape[1]
    if x.rank == 3 and not num_heads:
        hidden, size = b.fixed_shape((x.shape[2], turned), "the number of heads")
        num_heads = max(hidden // max(size, 1), 1)
    heads = by_head(b, x, "the input", num_heads or None)
    batch, _, length, features = heads.shape
    wanted = rotary_embedding_dim or features
    b.require(equal(turned, wanted, "cos_cache turns ", turned, " features in place of ", wanted))

    require_positions(b, positions)
    if positions.rank < 2:
        first = b.reshape(b.scalar(positions, "position_ids of rank 1"), (1, 1))
        positions = b.apply("add", first, b.positions(length))
    else:
        positions = sized(b, positions, "position_ids", (batch, length))
    y = rotated(b, heads, positions, cos, sin, interleaved)
    return heads_joined(b, y) if x.rank == 3 else y
