"""PoCL runs a block's threads in turn, and so would hide most races."""

import os
import subprocess
import sys

import pytest

from tests.gpu.layers import LAYERS
from tests.support.tools import needs_oclgrind

pytestmark = needs_oclgrind


def findings(folder, root, *fault):
    """Oclgrind exits with 0 whatever it finds."""
    command = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "5", sys.executable]
    done = subprocess.run(
        [*command, "-m", "tests.gpu.under_oclgrind", *fault],
        env=os.environ | {"OCLGRIND_LOG": str(folder / "log"), "TENSORKILN_OPENCL_DEVICE": "grind"},
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == (1 if fault else len(LAYERS))
    return (folder / "log").read_text()


@pytest.mark.gate
def test_no_kernel_races_or_leaves_its_buffers(tmp_path, pytestconfig):
    assert findings(tmp_path, pytestconfig.rootpath) == ""


@pytest.mark.parametrize(
    ("fault", "words"), [("barriers", "data race"), ("bounds", "Invalid read")]
)
@pytest.mark.gate
def test_a_planted_fault_is_found(tmp_path, pytestconfig, fault, words):
    assert words in findings(tmp_path, pytestconfig.rootpath, fault)
