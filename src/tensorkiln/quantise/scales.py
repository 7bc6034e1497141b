"""Chooses one layer's exponents, and rounds its weights and bias to integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.quantise.calibration import Statistics, rounded, widest_exponent
from tensorkiln.quantise.layers import FloatLayer

_MOST_SHIFT = 21
_MOST_BIAS = 1 << 29
"""After the greatest shift it still saturates, so clipping to it changes no result."""
_WEIGHT_CANDIDATES = 3


@dataclass(frozen=True)
class Integers:
    weights: Array
    bias: Array
    """With the half that makes the shift round."""
    sums: Array
    """The exponent of each channel's sums."""
    result: int
    weight_error: float


def to_integers(
    layer: FloatLayer, seen: Statistics, input: int, residual: int | None, wanted: int
) -> Integers:
    """Chooses a layer's exponents, and rounds its weights and bias.

    `input` and `residual` are exponents, and `wanted` is the best one for the result.
    """
    weights = layer.weights.reshape(*layer.weights.shape[:2], -1)
    exponents = _weight_exponents(weights, seen.mean_square)
    result = min(wanted, input + int(exponents.min()))
    coarsest = result if residual is None else min(result, residual)
    exponents = np.minimum(exponents, coarsest + _MOST_SHIFT - input)
    result = min(result, input + int(exponents.min()))
    kept = rounded(weights, exponents[:, None, None])

    # Rounding the weights and the input moves each channel's mean, and the bias moves it back.
    seen_mean = seen.rounded_means.get(input, seen.mean)
    bias = layer.bias + weights.sum(axis=2) @ seen.mean - kept.sum(axis=2) @ seen_mean
    sums = input + exponents
    codes = np.clip(np.rint(np.ldexp(bias, sums)), -_MOST_BIAS, _MOST_BIAS).astype(np.int32)
    return Integers(
        np.ldexp(kept, exponents[:, None, None]).astype(np.int8).reshape(layer.weights.shape),
        (codes + (1 << (sums - result) >> 1)).astype(np.int32),
        sums.astype(np.int32),
        result,
        float(np.linalg.norm(kept - weights) / (np.linalg.norm(weights) or 1)),
    )


def _weight_exponents(weights: Array, energy: Array) -> Array:
    """Picks the exponent that least disturbs each filter's sums.

    `energy` is that of each input channel.
    """
    widest = widest_exponent(np.abs(weights).max(axis=(1, 2)))
    errors = [
        np.square(rounded(weights, widest[:, None, None] + finer) - weights).sum(axis=2) @ energy
        for finer in range(_WEIGHT_CANDIDATES)
    ]
    return np.asarray(widest + np.argmin(errors, axis=0), np.int32)
