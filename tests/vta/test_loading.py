"""A package for VTA needs only the runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.release.record import feeds_of
from tests.support.models import assert_matches

TESTS = Path(__file__).parents[1]
FIRST = TESTS / "release" / "first"


def test_the_simulator_runs_a_package_without_the_compiler(tmp_path):
    np.savez(data := tmp_path / "data.npz", **feeds_of(FIRST, "vta"))
    script = TESTS / "models" / "run_without_compiler.py"
    subprocess.run([sys.executable, script, FIRST / "vta.tkm", data], check=True)
    assert_matches([np.load(data)["arr_0"]], [np.load(FIRST / "vta.npz")["y"]])
