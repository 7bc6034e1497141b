import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2_greedy.py"
EXPORT = Path(platformdirs.user_cache_dir("tensorkiln"), "exports", "distilgpt2")


@pytest.mark.full
def test_greedy_tokens_match_onnx_runtime(target):
    """The first run needs torch, here or in the Python that `TENSORKILN_EXPORT_PYTHON` names."""
    python = os.environ.get("TENSORKILN_EXPORT_PYTHON")
    if not (python or importlib.util.find_spec("torch") or (EXPORT / "vocabulary.json").exists()):
        pytest.skip("exporting needs the dependency group export-models")
    options = ["--target", str(target), "--folder", EXPORT, "--tokens", "24"]
    options += ["--export-python", python or sys.executable]
    done = subprocess.run([sys.executable, EXAMPLE, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The 24 tokens are the same." in done.stdout
