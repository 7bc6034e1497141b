"""A GPU target against PyTorch eager, at batch 1: `python -m benchmarks.gpu`.

Both times run from inputs in the host's memory to outputs there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.tuning import heading, row
from tensorkiln.cli.timing import time_runs
from tensorkiln.runtime.model import executable_of

TOLERANCE = 1e-4


def race(name, target, device, folder):
    python = os.environ.get("TENSORKILN_EXPORT_PYTHON", sys.executable)
    script = Path(__file__).with_name("torch_eager.py")
    subprocess.run([python, script, name, device, folder], check=True, stdout=subprocess.DEVNULL)
    theirs, expected = (
        float((folder / "milliseconds").read_text()),
        np.load(folder / "expected.npy"),
    )
    model, feeds = tk.compile(folder / "model.onnx", target), dict(np.load(folder / "feeds.npz"))
    error = np.abs(model.run(feeds)[0] - expected).max() / np.abs(expected).max()
    ours = np.median(time_runs(model, feeds, at_least=5, seconds=2))
    kernels = executable_of(model).time_calls(feeds)[:, 0].sum() / 1e6
    row(name, *(f"{x:.2f}" for x in (ours, kernels, theirs, theirs / ours)), f"{error:.0e}")
    return error <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["ResNet-18", "MobileNetV2", "MiniLM"])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--torch-device", default="cuda")
    options = parser.parse_args()
    heading("Model", "Tensorkiln, ms", "In kernels, ms", "PyTorch eager, ms", "Speed-up", "Error")
    with tempfile.TemporaryDirectory() as temporary:
        right = [
            race(x, options.target, options.torch_device, Path(temporary)) for x in options.models
        ]
    sys.exit(0 if all(right) else "An answer is wrong.")
