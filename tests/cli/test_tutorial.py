"""Every program and command in the tutorial runs, in order, and does what the page says."""

import re
import shlex
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.gate
def test_the_tutorial_can_be_followed(cli):
    printed = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S):
        if language == "python":
            exec(code, {})
        for _, command, *arguments in map(shlex.split, code.splitlines() * (language == "sh")):
            outcome = cli(command, *arguments)
            assert outcome.status == 0, outcome.stderr
            printed[command] = outcome.stdout
    assert "The outputs match" in printed["run"]
    assert "of 3 kernels" in printed["inspect"] and "matmul, add, max" in printed["inspect"]
    assert Path("portable.tkm").exists()
