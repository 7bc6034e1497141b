"""Decoders of several families, as GenAI's model builder writes them, against ONNX Runtime."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import platformdirs
import pytest

import tensorkiln as tk
from tests.decoders import build_families

pytestmark = pytest.mark.full

STEPS = (19, 1, 1)
"""The prompt is longer than a sliding window, and no multiple of a tile."""


@pytest.fixture(scope="session")
def families():
    """The first run needs the builder, here or in the Python of `TENSORKILN_EXPORT_PYTHON`."""
    script = Path(build_families.__file__)
    version = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    folder = Path(platformdirs.user_cache_dir("tensorkiln"), "exports", f"families-{version}")
    if all((folder / name).exists() for name in build_families.MODELS):
        return folder
    python = os.environ.get("TENSORKILN_EXPORT_PYTHON")
    if not (python or importlib.util.find_spec("onnxruntime_genai")):
        pytest.skip("building needs the dependency group export-models")
    folder.mkdir(parents=True, exist_ok=True)
    # The lock makes the other workers wait for the first one's models.
    command = ["flock", folder, python or sys.executable, script, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return folder


def first_past(folder):
    """Gives empty caches. A windowed one has its rows from the start, too few for the prompt."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    windowed, past = decoder.get("sliding_window", {}).get("layers", ()), {}
    for layer in range(decoder["num_hidden_layers"]):
        rows = build_families.WINDOW + 4 if layer in windowed else 0
        zeros = np.zeros((1, decoder["num_key_value_heads"], rows, decoder["head_size"]), "float32")
        past |= {f"past_key_values.{layer}.{kind}": zeros for kind in ("key", "value")}
    return past


def unrounded_session(path):
    """Keeps ONNX Runtime in float32. Its own rounding errs by 4e-2 with blocks of 128."""
    model = onnx.load(path)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    return ort.InferenceSession(model.SerializeToString())


def present_of(past):
    return past.replace("past_key_values", "present")


@pytest.mark.parametrize("name", build_families.MODELS)
def test_a_prompt_and_two_cached_steps_match_onnx_runtime(families, name, target):
    path = families / name / "model.onnx"
    session, model = unrounded_session(path), tk.compile(path, target)
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]
    # We round activations to int8 where the file allows it.
    tolerance = 1e-4 if "fp32" in name or "accuracy1" in name else 5e-2
    rng, total = np.random.default_rng(0), 0
    our_past = their_past = first_past(path.parent)
    # ONNX Runtime leaves a windowed cache's spare rows undefined: later logits are its check.
    windowed = [present_of(each) for each, array in our_past.items() if array.size]
    for length in STEPS:
        total += length
        feeds = {
            "input_ids": rng.integers(3, build_families.VOCABULARY, (1, length)),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - length, total)[None],
        }
        feeds = {each: feeds[each] for each in inputs if each in feeds}
        ours = dict(zip(outputs, model.run(feeds | our_past), strict=True))
        theirs = dict(zip(outputs, session.run(None, feeds | their_past), strict=True))
        for each in (each for each in outputs if each not in windowed):
            bound, where = tolerance * np.abs(theirs[each]).max(), f"{each} at {total} tokens"
            np.testing.assert_allclose(
                ours[each], theirs[each], 0, bound, False, where, strict=True
            )
        our_past = {each: ours[present_of(each)] for each in our_past}
        their_past = {each: theirs[present_of(each)] for each in their_past}
