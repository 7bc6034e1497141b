"""Converts operators that write at positions given by data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.base.dtypes import BOOL, FLOAT64, INT64, UINT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.converters.window import window_of
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import product
from tensorkiln.ops.scatter import same_shape


def _scattered(
    b: OnnxBuilder,
    scatter: Callable[..., Value],
    x: Value,
    indices: Value,
    updates: Value,
    how: str,
) -> Value:
    expect_one_of(how, "reduction", "none", "add", "mul", "max", "min", "mean")
    if how != "mean":
        return scatter(x, indices, updates, op=None if how == "none" else how)
    if x.dtype is BOOL:
        raise ModelError("bool elements have no mean")

    def summed(term: Callable[[Value], Value]) -> Value:
        return scatter(term(x), indices, term(updates), op="add")

    counts = summed(lambda part: b.full(1, part.shape, INT64))
    mean = _float_mean if x.dtype.is_float else _integer_mean
    return b.cast(mean(b, summed, counts, x), x.dtype)


_Summed = Callable[[Callable[[Value], Value]], Value]
"""Adds up some function of the contributions to each element."""


def _float_mean(b: OnnxBuilder, summed: _Summed, counts: Value, x: Value) -> Value:
    def mean(scale: float) -> Value:
        total = summed(lambda part: b.scaled(b.cast(part, FLOAT64), scale))
        return b.scaled(b.apply("div", total, b.cast(counts, FLOAT64)), 1 / scale)

    plain = mean(1)
    if x.dtype is not FLOAT64:
        return plain
    is_finite = b.apply("lt", b.apply("abs", plain), FLOAT64.highest)
    return b.apply("select", is_finite, plain, mean(2.0**-64))  # Only the sum may have overflowed.


def _integer_mean(b: OnnxBuilder, summed: _Summed, counts: Value, x: Value) -> Value:
    """Takes a mean of integers, rounded down.

    It is long division in two digits of 32 bits, so that no sum overflows.
    """
    wide = UINT64 if x.dtype is UINT64 else INT64
    high = summed(lambda part: b.cast(b.apply("shr", b.cast(part, wide), 32), INT64))
    low = summed(lambda part: b.apply("and", b.cast(part, INT64), (1 << 32) - 1))
    carry = b.apply("rem", b.apply("add", b.apply("rem", high, counts), counts), counts)
    first = b.apply("div", b.apply("sub", high, carry), counts)
    second = b.apply("div", b.apply("add", b.apply("shl", carry, 32), low), counts)
    return b.apply("add", b.apply("shl", first, 32), second)


@converter("Scatter")
@converter("ScatterElements")
def scatter_elements(
    b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    expect_rank(indices, "indices", x.rank)
    scatter = partial(b.apply, "scatter_elements", axis=axis_of(axis, x.rank))
    return _scattered(b, scatter, x, indices, updates, reduction)


@converter("ScatterND")
def scatter_nd(
    b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    expect_rank(x, "the data", 1, or_more=True)
    expect_rank(indices, "indices", 1, or_more=True)
    (depth,) = b.fixed_shape(indices.shape[-1:], "the last dimension of indices")
    if depth > x.rank:
        raise ModelError(f"indices {list(indices.shape)} do not address data {list(x.shape)}")
    return _scattered(b, partial(b.apply, "scatter_nd"), x, indices, updates, reduction)


@converter("TensorScatter")
def tensor_scatter(
    b: OnnxBuilder, x: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    expect_one_of(mode, "mode", "linear", "circular")
    expect_rank(update, "the update", x.rank)
    axis = axis_of(axis, x.rank)
    if axis == 0:
        raise ModelError("axis cannot be the batch's")
    starts = starts or b.full(0, x.shape[:1], INT64)
    return b.apply("overwrite", x, update, starts, axis=axis, circular=mode == "circular")


@converter("MaxUnpool")
def max_unpool(
    b: OnnxBuilder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = window_of(x, kernel_shape, "NOTSET", pads, strides, ())
    for requirement in same_shape("the indices", indices.shape, x.shape):
        b.require(requirement)
    axes = zip(x.shape[2:], window.size, window.strides, window.before, window.after, strict=True)
    shape = x.shape[:2] + tuple((n - 1) * step + k - p - q for n, k, step, p, q in axes)
    if output_shape:
        shape = b.integers(output_shape, "output_shape", least=0)
        expect_length(shape, "output_shape", x.rank)
    zeros = b.reshape(b.broadcast(b.constant(0, x.dtype), shape), (product(shape),))
    flat = (b.reshape(part, (x.size,)) for part in (indices, x))
    return b.reshape(b.apply("scatter_elements", zeros, *flat, axis=0, op=None), shape)
