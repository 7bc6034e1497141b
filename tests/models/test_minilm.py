import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.hub import local_path
from tests.support.models import assert_matches, compile_for, onnx_runtime

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
VOCABULARY = 30522
TOLERANCE = 1e-4


def tokens(batch, length):
    """Each text has its own amount of padding."""
    rng = np.random.default_rng([batch, length])
    used = rng.integers(length // 2 + 1, length + 1, (batch, 1))
    return {
        "input_ids": rng.integers(0, VOCABULARY, (batch, length)),
        "attention_mask": (np.arange(length) < used).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def expected(feeds):
    return onnx_runtime(local_path(MINILM), feeds)


@cache
def dynamic_minilm(target):
    return tk.compile(MINILM, target)


def test_at_128_tokens_and_with_one_outside_the_vocabulary(target):
    feeds = tokens(1, 128)
    run = compile_for(MINILM, target, {name: x.shape for name, x in feeds.items()})
    for stray in (VOCABULARY, -VOCABULARY - 1, 2**62):
        ids = feeds["input_ids"].copy()
        ids[0, 77] = stray
        with pytest.raises(tk.TensorkilnError, match=f"word_embeddings/Gather.*{stray}"):
            run({**feeds, "input_ids": ids})
    assert_matches(run(feeds), expected(feeds), TOLERANCE)


def test_one_package_serves_every_size_without_the_compiler(target, tmp_path):
    dynamic_minilm(target).save(tmp_path / "minilm.tkm")
    sizes = [(1, 1), (1, 7), (8, 7), (3, 50), (1, 128), (2, 300)]
    files = {tmp_path / f"{batch}x{length}.npz": tokens(batch, length) for batch, length in sizes}
    for path, feeds in files.items():
        np.savez(path, **feeds)
    script = Path(__file__).with_name("run_without_compiler.py")
    subprocess.run([sys.executable, script, tmp_path / "minilm.tkm", *files], check=True)
    for path, feeds in files.items():
        with np.load(path) as outputs:
            assert_matches(list(outputs.values()), expected(feeds), TOLERANCE)


def test_a_text_longer_than_the_position_table_is_an_error(target):
    with pytest.raises(tk.TensorkilnError, match="513"):
        dynamic_minilm(target).run(tokens(1, 513))


def test_overlapping_calls_give_what_lone_calls_do(target):
    model = dynamic_minilm(target)
    batches = [tokens(1 + length % 2, length) for length in (5, 16, 33, 20)]
    alone = [model.run(feeds) for feeds in batches]
    with ThreadPoolExecutor(4) as threads:
        for results, wanted in zip(threads.map(model.run, batches * 4), alone * 4, strict=True):
            assert_matches(results, wanted, tolerance=0)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_it_runs_on_both_sides_of_a_fork_once_its_threads_have_started(target, tmp_path):
    dynamic_minilm(target).save(tmp_path / "minilm.tkm")
    model, feeds = tk.load(tmp_path / "minilm.tkm", threads=3), tokens(2, 40)
    before = model.run(feeds)

    def run_again():
        assert_matches(model.run(feeds), before, tolerance=0)

    child = multiprocessing.get_context("fork").Process(target=run_again, daemon=True)
    child.start()
    run_again()
    child.join(120)
    assert child.exitcode == 0
