"""The decoder benchmark's logic. Times that matter to a test are made up."""

import math

import numpy as np
import pytest

from benchmarks import decoder_files, decoders
from benchmarks.decoder_report import faults, report
from benchmarks.decoder_turns import Contestant, first_tokens, take_turns
from benchmarks.perplexity import CHUNK, perplexity


def made_up(**decode_rates):
    usual = {"weight_bytes": 9e7, "cache_bytes": 1e4, "peak_bytes": 2e8, "capacity": 1000}
    usual |= {"version": "1"}
    records = {name: usual | {"decode_rates": rates} for name, rates in decode_rates.items()}
    return {"title": "Tiny", "failures": [], "races": [{"context": 1000, "records": records}]}


@pytest.mark.parametrize(("instructions", "ratio"), [("native", "2.00"), ("avx2", "4.00")])
def test_the_faster_peer_is_one_with_the_same_instructions(instructions, ratio):
    result = made_up(tensorkiln=[1, 100, 101], genai=[50], **{"llama.cpp": [25]})
    result["bandwidth"] = {"buffer_bytes": 9e7, "rates": [2e10], "large_rate": 1e10}
    text = report([result], "llvm", 2, instructions)
    assert f"Decoding: {ratio} times the faster peer" in text
    assert "| Tensorkiln | 100.0 (1 to 101) | 100.0 | 10.0 (50%) | 200 |" in text


@pytest.mark.parametrize(("ours", "count"), [(10.05, 0), (10.2, 1), (9.8, 1), (math.nan, 1)])
def test_a_perplexity_that_strays_is_a_fault(ours, count):
    result = made_up() | {"perplexity": {"tokens": 9, "tensorkiln": ours, "onnxruntime": 10}}
    assert len(list(faults([result]))) == count


def test_perplexity_scores_each_token_by_the_logits_before_it():
    def step(feeds):
        totals.append(feeds["attention_mask"].size)
        return np.log(np.where(np.arange(5) == (feeds["input_ids"][..., None] + 1) % 5, 4, 1))

    totals = []
    assert perplexity(step, [n % 5 for n in range(CHUNK + 10)]) == pytest.approx(2)
    assert totals == [CHUNK, CHUNK + 9]


def test_an_engine_that_fails_is_recorded(tmp_path):
    settings = {"driver": tmp_path / "missing.so", "flash": False}
    broken = {"llama.cpp": Contestant("llama_cpp", tmp_path, 1, {}, settings)}
    for records in take_turns(broken, [1], 1, True), first_tokens(broken, [1], 1):
        assert "missing.so" in records["llama.cpp"]["failure"]


def test_an_interrupted_build_leaves_nothing_under_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_files, "FOLDER", tmp_path)
    with pytest.raises(decoder_files.BuildError, match="false failed"):
        decoder_files.built("model", lambda folder: decoder_files.run_quietly("false"))
    assert not (tmp_path / "model").exists()


def test_bandwidth_is_measured(tmp_path):
    assert 1e7 < decoders.read_bandwidth(1 << 22, 2, tmp_path) < 1e13


@pytest.mark.parametrize("words", ["7b", "--turns 0", "--contexts 10", "--target nothing"])
def test_bad_arguments_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        decoders.main(words.split())
