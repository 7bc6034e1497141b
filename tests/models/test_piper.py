"""A speech synthesiser, whose output has a length that depends on its data."""

import numpy as np
import pytest

from tensorkiln.hub import local_path
from tests.support.models import assert_matches, compile_for, onnx_runtime

PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOLERANCE = 1e-3


def utterance(phonemes, slowness=1.0):
    """Random phonemes with a pad after each, between the start and end marks, and no noise."""
    ids = np.zeros(2 * phonemes + 3, np.int64)
    ids[[0, -1]] = 1, 2
    ids[2:-1:2] = np.random.default_rng(phonemes).integers(14, 60, phonemes)
    return {
        "input": ids[None],
        "input_lengths": np.array([ids.size]),
        "scales": np.array([0, slowness, 0], np.float32),
    }


@pytest.mark.full
def test_one_compile_speaks_at_every_length(target):
    run = compile_for(PIPER, target)
    for feeds in (utterance(0), utterance(5), utterance(5, slowness=1.6), utterance(40)):
        assert_matches(run(feeds), onnx_runtime(local_path(PIPER), feeds), TOLERANCE)
