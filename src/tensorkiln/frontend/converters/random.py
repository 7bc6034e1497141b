"""Converts operators that draw random numbers."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from tensorkiln.base.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_rank
from tensorkiln.frontend.limits import check_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import ONNX_CODES, element_type, float_type
from tensorkiln.graph.ir import Value
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ir.index import Index
from tensorkiln.ir.scalar_ops import working_type
from tensorkiln.ops.host import DRAW


def _uniform(b: OnnxBuilder, shape: Sequence[Index], dtype: DType, seed: float | None) -> Value:
    """Draws fresh numbers strictly between 0 and 1, in the working type of `dtype`."""
    check_rank(len(shape))
    expect_at_least(0, "a dimension", *(extent for extent in shape if isinstance(extent, int)))
    draw = b.new_symbol("r")
    b.add(DRAW, (), {"defines": (draw,), "seeded": seed is not None}, ())
    bits = int.from_bytes(struct.pack(">d", seed)) if isinstance(seed, float) else seed or 0
    return b.apply("uniform", shape=tuple(shape), dtype=working_type(dtype), seed=bits, draw=draw)


@converter("RandomUniform")
def random_uniform(
    b: OnnxBuilder,
    *,
    shape: Sequence[Index],
    dtype: int,
    low: float,
    high: float,
    seed: float | None = None,
) -> Value:
    result = float_type(dtype, "dtype")
    fraction = _uniform(b, shape, result, seed)
    # As `high - low` could overflow, half of it is added twice.
    half = b.scaled(fraction, high / 2 - low / 2)
    drawn = b.cast(b.apply("add", b.apply("add", half, low), half), result)
    if not low < high:
        return drawn
    with np.errstate(over="ignore"):
        last = np.nextafter(np.array(high, result.numpy), np.array(low, result.numpy))
    return b.apply("min", drawn, b.constant(last, result))  # Rounding could reach `high`.


@converter("RandomNormal")
def random_normal(
    b: OnnxBuilder,
    *,
    shape: Sequence[Index],
    dtype: int,
    mean: float,
    scale: float,
    seed: float | None = None,
) -> Value:
    """Draws normal numbers by the Box-Muller transform."""
    result = float_type(dtype, "dtype")
    distance, turn = (_uniform(b, shape, result, seed) for _ in range(2))
    radius = b.apply("sqrt", b.scaled(b.apply("log", distance), -2))
    standard = b.apply("mul", radius, b.apply("cos", b.scaled(turn, math.tau)))
    return b.cast(b.apply("add", b.scaled(standard, scale), mean), result)


@converter("RandomUniformLike")
def random_uniform_like(
    b: OnnxBuilder, x: Value, *, low: float, high: float, dtype: int = 0, seed: float | None = None
) -> Value:
    dtype = dtype or ONNX_CODES[x.dtype]
    return random_uniform(b, shape=x.shape, dtype=dtype, low=low, high=high, seed=seed)


@converter("RandomNormalLike")
def random_normal_like(
    b: OnnxBuilder,
    x: Value,
    *,
    mean: float,
    scale: float,
    dtype: int = 0,
    seed: float | None = None,
) -> Value:
    dtype = dtype or ONNX_CODES[x.dtype]
    return random_normal(b, shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed)


@converter("Bernoulli")
def bernoulli(b: OnnxBuilder, p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    hit = b.apply("lt", _uniform(b, p.shape, FLOAT64, seed), b.cast(p, FLOAT64))
    return b.cast(hit, element_type(dtype) if dtype else p.dtype)


@converter("Multinomial")
def multinomial(
    b: OnnxBuilder, logits: Value, *, dtype: int, sample_size: int, seed: float | None = None
) -> Value:
    """Draws classes by taking the greatest of the noisy logits.

    With Gumbel noise added, each logit is the greatest with its own probability.
    """
    expect_rank(logits, "the input", 2)
    if (result := element_type(dtype)) not in (INT32, INT64):
        raise ModelError(f"the result must be int32 or int64, not {result}")
    batch, classes = logits.shape
    noise = _uniform(b, (batch, sample_size, classes), FLOAT64, seed)
    noise = b.apply("log", b.apply("neg", b.apply("log", noise)))
    noisy = b.apply("sub", b.reshape(b.cast(logits, FLOAT64), (batch, 1, classes)), noise)
    chosen = b.apply("arg_extremum", noisy, axis=2, op="max", last=False)
    return b.cast(b.without_axes(chosen, [2]), result)


@converter("Dropout", since=12)
def dropout(
    b: OnnxBuilder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, Value]:
    if training_mode is None or scalar_of(training_mode) == 0 or (ratio and scalar_of(ratio) == 0):
        return x, b.full(True, x.shape, BOOL)
    dtype = working_type(x.dtype)
    ratio = b.cast(b.scalar(ratio, "ratio"), dtype) if ratio else b.constant(0.5, dtype)
    ratio = b.apply("select", b.scalar(training_mode, "training_mode"), ratio, 0)
    kept = b.apply("le", ratio, _uniform(b, x.shape, dtype, seed))
    factor = b.apply("select", kept, b.apply("div", 1, b.apply("sub", 1, ratio)), 0)
    return b.cast(b.apply("mul", b.cast(x, dtype), factor), x.dtype), kept
