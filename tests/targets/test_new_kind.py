"""A distribution adds a kind of target, without a change to Tensorkiln."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import TargetError
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random

EXAMPLE = Path(__file__).with_name("example")
FEEDS = {"x": random(5, 12)}
MODEL = make_model(
    [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y")],
    FEEDS,
    constants={"a": random(12, 20, seed=1), "b": random(20, 7, seed=2)},
)
PROGRAM = """
import json, numpy as np, tensorkiln as tk
from tensorkiln.runtime.model import package_of

places = {}
for name, target in {"wide": "abacus", "narrow": "abacus -beads=8"}.items():
    tk.compile("model.onnx", target).save(f"{name}.tkm")
    model = tk.load(f"{name}.tkm")
    np.save(name, model.run({"x": np.load("x.npy")})[0])
    places[name] = [[x.device, x.on_host_because] for x in package_of(model).manifest.calls]
print(json.dumps(places))
"""


def test_a_toy_accelerator_runs_a_model_of_two_layers(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", FEEDS["x"])
    # A new process, as workers that are already running would not find the distribution.
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(EXAMPLE), *sys.path])}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "wide": [["abacus", None], ["llvm", "an abacus has no max"], ["abacus", None]],
        "narrow": [["llvm", "it has too few beads"], ["abacus", None]],
    }
    for name in ("wide", "narrow"):
        assert_matches([np.load(tmp_path / f"{name}.npy")], onnx_runtime(MODEL, FEEDS))


def test_the_example_is_short():
    assert len((EXAMPLE / "abacus.py").read_text().splitlines()) < 150


@pytest.mark.parametrize(
    ("reference", "message"),
    [("no_such_module:KIND", "Install its package again"), ("math:pi", "is not a TargetKind")],
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, reference, message):
    (folder := tmp_path / "broken-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[tensorkiln.targets]\nbroken = {reference}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TargetError, match=message):
        tk.Target("broken")
