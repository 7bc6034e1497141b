import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import platformdirs
import pytest
from tokenizers import Tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2_greedy.py"
EXPORT = Path(platformdirs.user_cache_dir("tensorkiln"), "exports", "distilgpt2")
PROMPT = "The kiln was hot, and the potter said that"


@pytest.mark.full
def test_greedy_tokens_match_onnx_runtime(target):
    """The first run needs torch, here or in the Python that `TENSORKILN_EXPORT_PYTHON` names."""
    python = os.environ.get("TENSORKILN_EXPORT_PYTHON")
    if not (python or importlib.util.find_spec("torch") or (EXPORT / "config.json").exists()):
        pytest.skip("exporting needs the dependency group export-models")
    options = [PROMPT, "--target", str(target), "--folder", EXPORT, "--tokens", "24"]
    options += ["--export-python", python or sys.executable]
    done = subprocess.run([sys.executable, EXAMPLE, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    tokenizer = Tokenizer.from_file(str(EXPORT / "tokenizer.json"))
    ids = tokenizer.encode(PROMPT).ids
    session = onnxruntime.InferenceSession(EXPORT / "model.onnx")
    empty = {x.name: np.zeros((1, 12, 0, 64), np.float32) for x in session.get_inputs()[1:]}
    for _ in range(24):
        ids.append(int(session.run(["logits"], {"tokens": [ids], **empty})[0].argmax()))
    assert done.stdout == tokenizer.decode(ids) + "\n"
