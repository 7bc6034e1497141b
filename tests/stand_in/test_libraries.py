"""Libraries that are built on ONNX Runtime run unmodified on the stand-in, with its results.

They run in a Python of their own, under `python -m tensorkiln.onnxruntime`.
"""

from dataclasses import replace

import pytest

from benchmarks.switch import LIBRARIES, OURS, SERVERS, error_of, race, switch_python
from tests.support.tools import needs

pytestmark = [pytest.mark.full, needs(switch_python().exists(), "the libraries: bash .ci/switch")]


def matching_outputs(trial):
    standings = race(trial, rounds=0)
    assert error_of(standings) <= trial.tolerance
    return standings[OURS].outputs


def test_fastembed_finds_the_text_that_was_asked_for():
    (vectors,) = matching_outputs(LIBRARIES["fastembed"])
    assert (vectors[:-1] @ vectors[-1]).argmax() == 0


def test_rapidocr_reads_pages_of_several_sizes_either_way_up():
    texts = matching_outputs(LIBRARIES["rapidocr"])[::3]
    for lines, word in zip(texts, ("kiln", "cooled", "glaze"), strict=True):
        assert sum(word in line for line in lines) == 2


def test_magika_tells_code_from_data():
    labels, _ = matching_outputs(LIBRARIES["magika"])
    assert {"python", "json"} <= set(labels)


def test_silero_finds_each_sentence():
    spans, chances = matching_outputs(LIBRARIES["silero"])
    assert len(spans) >= 6 and chances.min() < 0.1 and chances.max() > 0.9


def test_piper_speaks_each_sentence():
    sounds = matching_outputs(LIBRARIES["piper"])
    assert len(sounds) == 2 and all(sound.size > 22050 for sound in sounds)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimum_extracts_features(use_io_binding):
    trial = LIBRARIES["optimum"]
    settings = trial.settings | {"use_io_binding": use_io_binding}
    batch, single = matching_outputs(replace(trial, settings=settings))
    assert batch.shape[::2] == (8, 384) and single.shape[::2] == (1, 384)


@pytest.mark.parametrize("name", ["minilm-8", "silero-8"])
def test_a_servers_threads_share_a_session(name):
    (answers,) = matching_outputs(SERVERS[name])
    assert (answers == answers[0, 0]).all()
