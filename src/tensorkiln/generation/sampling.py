"""Chooses each token from the logits, without sorting them."""

from __future__ import annotations

import math
import random
from numbers import Integral, Real
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError, ModelError
from tensorkiln.generation.config import DecoderConfig

_BLOCK = 512
"""A running sum is serial. So a draw takes a block by its vectorised sum, and then a token."""
_HOTTEST = 1e30
"""Beyond this and its inverse, a temperature changes nothing, and float32 would overflow."""


class TokenSampler:
    """Chooses the tokens of one generation. Settings that are None are the config's."""

    def __init__(
        self,
        config: DecoderConfig,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is not None and not (_is_real(temperature) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number from 0 up, not {temperature!r}.")
        if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
        check_count("top_k", top_k)
        check_count("seed", seed)
        if temperature is None:
            is_asked = top_k is not None or top_p is not None
            temperature = config.temperature if config.samples or is_asked else 0
        self._top_k = int(config.top_k if top_k is None else top_k)
        self._top_p = float(top_p or config.top_p or 1)  # To GenAI, 0 is no limit.
        self._is_greedy = temperature == 0 or self._top_k == 1
        self._sharpness = 1 / float(min(max(temperature, 1 / _HOTTEST), _HOTTEST))
        self._random = random.Random(None if seed is None else int(seed))

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # It is the first NaN, if there is one.
        if not math.isfinite(peak := logits[best]):
            raise ModelError(f"The model gives {peak} as a logit, so no token can be chosen.")
        if self._is_greedy:
            return best
        ids = None
        if 0 < self._top_k < logits.size:
            ids = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[ids]
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - peak
            weights *= self._sharpness
            np.exp(weights, out=weights)
        chosen = self._draw_from_nucleus(weights) if self._top_p < 1 else self._draw(weights)
        return chosen if ids is None else int(ids[chosen])

    def _draw_from_nucleus(self, weights: Array) -> int:
        """Draws until the tokens that are likelier than the drawn one weigh less than `top_p`.

        A token that fails rules out all that are no likelier, which is about half of the weight.
        """
        most = self._top_p * float(weights.sum())
        while True:
            chosen = self._draw(weights)
            weights = weights * (weights > weights[chosen])
            if float(weights.sum()) < most:
                return chosen

    def _draw(self, weights: Array) -> int:
        if weights.size <= _BLOCK:
            sums = weights.cumsum(dtype=np.float64)
            return int(sums.searchsorted(self._random.random() * sums[-1], "right"))
        start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)))
        return start + self._draw(weights[start : start + _BLOCK])


def check_count(name: str, value: Any) -> None:
    if value is not None and not (is_whole(value) and value >= 0):
        raise InputError(f"{name} must be a whole number from 0 up, not {value!r}.")


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
