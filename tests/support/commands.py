"""Runs the command line inside the test's process."""

import json
from dataclasses import dataclass

import pytest

from tensorkiln.cli import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def report(self, status=0):
        assert self.status == status, self.stderr
        return json.loads(self.stdout)

    def refusal(self):
        """The message of a command that was given bad input."""
        assert (self.status, self.stdout) == (2, ""), self.stderr
        assert "Traceback" not in self.stderr
        return self.stderr


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_TRACEBACK", "1")

    def invoke(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Outcome(ending.value.code, *capsys.readouterr())

    return invoke
