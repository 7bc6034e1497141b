"""Draws, against probabilities that are worked out by sorting."""

import numpy as np
import pytest

from tensorkiln import TensorkilnError
from tensorkiln.generation.config import read_config
from tensorkiln.generation.sampling import TokenSampler

DEFAULTS = read_config({})
LOGITS = np.full(1100, -np.inf, np.float32)
LOGITS[[3, 511, 512, 600, 1024, 1099]] = 1, 2.5, 0, 2, 1.5, -1


def probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp(LOGITS[order].astype(float) / temperature)
    weights *= (weights.cumsum() - weights) < top_p * weights.sum()
    return np.bincount(order, weights / weights.sum(), LOGITS.size)


@pytest.mark.parametrize(
    "settings", [(1, 0, 1), (3, 0, 1), (1, 3, 1), (1, 900, 1), (1, 0, 0.8), (2, 4, 0.5)]
)
def test_tokens_are_drawn_as_often_as_they_should_be(settings):
    sampler, count = TokenSampler(DEFAULTS, *settings, seed=0), 1500
    drawn = np.bincount([sampler.choose(LOGITS) for _ in range(count)], minlength=LOGITS.size)
    expected = probabilities(*settings)
    assert (np.abs(drawn / count - expected) <= 4 * np.sqrt(expected / count)).all()


@pytest.mark.filterwarnings("error")
def test_extreme_settings_and_logits():
    assert TokenSampler(DEFAULTS, temperature=1e-320).choose(LOGITS * np.float32(1e30)) == 511
    assert TokenSampler(DEFAULTS, top_p=1e-320).choose(LOGITS) == 511
    assert np.isfinite(LOGITS[TokenSampler(DEFAULTS, temperature=1e300).choose(LOGITS)])
    with pytest.raises(TensorkilnError, match="gives nan as a logit"):
        TokenSampler(DEFAULTS).choose(np.array([1, np.nan], np.float32))
