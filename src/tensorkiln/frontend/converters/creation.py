"""Converts operators that make tensors out of attributes, sizes and positions."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, INT64, Array, dtype_of
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_rank
from tensorkiln.frontend.converters.arithmetic import sign
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.folding import known_elements
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ir.index import Index, ceil_div


@converter("Constant")
def constant(
    b: OnnxBuilder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
) -> Value:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_int, INT64),
        (value_ints, INT64),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
    ]
    given = [b.constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value attribute, but has {len(given)}")
    return given[0]


@converter("Shape")
def shape(b: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.sizes(x.shape[start:end])


@converter("Size")
def size(b: OnnxBuilder, x: Value) -> Value:
    return b.sizes([x.size], ())


@converter("ConstantOfShape")
def constant_of_shape(b: OnnxBuilder, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros(1, np.float32) if value is None else value
    if fill.size != 1:
        raise ModelError(f"value must be one number, but has shape {list(fill.shape)}")
    return b.full(fill.item(), b.integers(shape, "the shape", least=0), dtype_of(fill.dtype))


@converter("Range")
def range_(
    b: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    """Converts Range. `stash_type` only concerns the 16-bit float types."""
    start, limit = b.scalar(start, "start"), b.scalar(limit, "limit")
    delta = b.scalar(delta, "delta")
    if scalar_of(delta) == 0:
        raise ModelError("delta cannot be 0")
    result = b.apply("iota", length=_range_length(b, start, limit, delta), dtype=start.dtype)
    if scalar_of(delta) != 1:
        result = b.apply("mul", result, delta)
    return result if scalar_of(start) == 0 else b.apply("add", result, start)


def _range_length(b: OnnxBuilder, start: Value, limit: Value, delta: Value) -> Index:
    first, last, step = known_elements(start), known_elements(limit), scalar_of(delta)
    if first and last and isinstance(step, int):
        return b.at_least_zero(ceil_div((last[0] - first[0]) * (1 if step > 0 else -1), abs(step)))
    if start.dtype.is_float:
        steps = b.cast(b.apply("ceil", b.apply("div", b.apply("sub", limit, start), delta)), INT64)
    else:
        start, limit, delta = (b.cast(x, INT64) for x in (start, limit, delta))
        distance = b.apply("mul", b.apply("sub", limit, start), sign(b, delta))
        further = b.apply("div", b.apply("sub", distance, 1), b.apply("abs", delta))
        steps = b.apply("select", b.apply("lt", 0, distance), b.apply("add", further, 1), 0)
    return b.integers(b.apply("max", steps, 0), "the length", least=0)[0]


def _diagonal_numbers(b: OnnxBuilder, x: Value) -> Value:
    """Numbers the diagonals of the last two axes: 0 on the main one, 1 just above it, and so on."""
    return b.apply("sub", b.positions(x.shape[-1]), b.positions(x.shape[-2], trailing=1))


@converter("EyeLike")
def eye_like(b: OnnxBuilder, x: Value, *, k: int, dtype: int | None = None) -> Value:
    expect_rank(x, "the input", 2)
    ones = b.apply("eq", _diagonal_numbers(b, x), k)
    return b.cast(ones, x.dtype if dtype is None else element_type(dtype))


@converter("Trilu")
def trilu(b: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    numbers, edge = _diagonal_numbers(b, x), b.scalar(k, "k") if k else b.constant(0, INT64)
    kept = b.apply("le", edge, numbers) if upper else b.apply("le", numbers, edge)
    return b.apply("select", kept, x, 0)


@converter("OneHot")
def one_hot_9(b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    axis = axis_of(axis, indices.rank + 1)
    expect_rank(values, "values", 1)
    b.require(equal(values.size, 2, "values must hold 2 elements, not ", values.size))
    off, on = (b.reshape(b.slice(values, {0: (at, 1, 1)}), ()) for at in range(2))
    (classes,) = b.integers(b.cast(b.scalar(depth, "depth"), INT64), "depth", least=0)
    chosen = b.reshape(b.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = b.apply("eq", chosen, b.positions(classes, trailing=indices.rank - axis))
    return b.apply("select", hot, on, off)


@converter("OneHot", since=11)
def one_hot(b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    """Converts OneHot from opset 11, where negative indices count from the end."""
    indices, depth = b.cast(indices, INT64), b.cast(b.scalar(depth, "depth"), INT64)
    indices = b.apply("select", b.apply("lt", indices, 0), b.apply("add", indices, depth), indices)
    return one_hot_9(b, indices, depth, values, axis=axis)
