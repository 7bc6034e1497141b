import numpy as np
import pytest

from tensorkiln.hub import local_path
from tests.models.test_minilm import tokens
from tests.support.models import assert_matches, compile_for, onnx_runtime

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"


@pytest.mark.full
def test_it_matches_over_many_texts(target):
    """A rounding that falls the other way moves a whole code, so single outputs differ widely."""
    run, cosines = compile_for(MODEL, target), []
    for batch, length in [(1, 7), (1, 128), (4, 12), (8, 24), (3, 50), (8, 9)]:
        feeds = tokens(batch, length)
        results, expected = run(feeds), onnx_runtime(local_path(MODEL), feeds)
        assert_matches(results, expected, 0.15)
        ours, theirs = (outputs[0].reshape(batch, -1) for outputs in (results, expected))
        cosines += [np.corrcoef(a, b)[0, 1] for a, b in zip(ours, theirs, strict=True)]
    assert np.mean(cosines) >= 0.995
