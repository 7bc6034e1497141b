"""Converts operators that read at positions given by data."""

from __future__ import annotations

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ir.index import LIMIT


@converter("Gather")
def gather(b: OnnxBuilder, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    index, extent = scalar_of(indices), x.shape[axis]
    if not isinstance(index, int) or abs(index) >= LIMIT:
        return b.apply("gather", x, indices, axis=axis)
    # One known position is only addressing, and needs no check in the kernel.
    needed = -index if index < 0 else index + 1
    b.require(
        at_least(extent, needed, f"index {index} is out of range for an axis of size ", extent)
    )
    row = b.slice(x, {axis: (index + extent if index < 0 else index, 1, 1)})
    return b.reshape(row, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@converter("GatherElements")
def gather_elements(b: OnnxBuilder, x: Value, indices: Value, *, axis: int) -> Value:
    expect_rank(indices, "indices", x.rank)
    return b.apply("gather_elements", x, indices, axis=axis_of(axis, x.rank))


@converter("GatherND")
def gather_nd(b: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ModelError(f"batch_dims cannot be {batch_dims} for ranks {x.rank} and {indices.rank}")
    (depth,) = b.fixed_shape(indices.shape[-1:], "the last dimension of indices")
    if not 0 <= depth <= x.rank - batch_dims:
        raise ModelError(f"indices {list(indices.shape)} do not address data {list(x.shape)}")
    return b.apply("gather_nd", x, indices, batch_axes=batch_dims)


@converter("ReverseSequence")
def reverse_sequence(
    b: OnnxBuilder, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    expect_rank(lengths, "sequence_lens", 1)
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("of batch_axis and time_axis, one must be 0 and the other 1")
    batch, given = x.shape[batch_axis], lengths.shape[0]
    b.require(equal(given, batch, "there are ", given, " lengths for a batch of ", batch))
    lengths = b.reshape(lengths, (batch, *[1] * (x.rank - 1 - batch_axis)))
    times = b.positions(x.shape[time_axis], trailing=x.rank - 1 - time_axis)
    mirrored = b.apply("sub", b.apply("sub", lengths, 1), times)
    sources = b.apply("select", b.apply("lt", times, lengths), mirrored, times)
    return b.apply("gather_elements", x, b.broadcast(sources, x.shape), axis=time_axis)
