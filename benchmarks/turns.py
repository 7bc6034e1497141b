"""Lets engines take turns, so that the machine's drift falls on all of them alike."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


@dataclass
class Contestant:
    engine: str
    model: Path
    settings: dict = field(default_factory=dict)
    """Further arguments of the engine's function."""
    source: Path | None = None
    """The folder to import Tensorkiln from, if not the usual one."""
    python: tuple = (sys.executable,)
    """The command that stands for `python`."""


@dataclass
class Standing:
    times: list = field(default_factory=list)
    """The median milliseconds of each turn."""
    mib: float = 0
    outputs: list = field(default_factory=list)
    facts: dict = field(default_factory=dict)
    failure: str | None = None


def environment_for(source):
    """Gives the environment of a process that imports Tensorkiln from `source`, if given."""
    folders = [source, ROOT, os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(each) for each in folders if each)}


def ending(status):
    return f"killed by signal {-status}" if status < 0 else f"exited with status {status}"


class _Runner:
    """Talks to one contestant's process, and keeps its standing."""

    def __init__(self, contestant, feeds_path, threads, outputs_path):
        command = [*contestant.python, "-m", "benchmarks.engine", contestant.engine]
        command += [contestant.model, feeds_path, str(threads), outputs_path]
        command.append(json.dumps(contestant.settings))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            command, env=environment_for(contestant.source), bufsize=0, **pipes
        )
        self.standing = Standing()
        if (facts := self._answer()) is not None:
            with np.load(outputs_path) as outputs:
                self.standing.facts, self.standing.outputs = facts, list(outputs.values())

    def _answer(self):
        line = self.process.stdout.readline()
        answer = json.loads(line) if line else {"failure": ending(self.process.wait())}
        self.standing.failure = answer.get("failure")
        return None if self.standing.failure else answer

    def turn(self, seconds, counts=True):
        if self.standing.failure:
            return
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{seconds}\n".encode())
        if (answer := self._answer()) and counts:
            self.standing.times.append(answer["ms"])
            self.standing.mib = answer["mib"]


def take_turns(contestants, feeds, threads, rounds, seconds=0.5, may_fail=False):
    """Returns each contestant's standing, by its label. A failure exits, unless `may_fail`."""
    runners = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(feeds_path := Path(folder, "feeds.npz"), **feeds)
        try:
            for label, contestant in contestants.items():
                runners[label] = _Runner(contestant, feeds_path, threads, Path(folder, "out.npz"))
                if rounds:
                    runners[label].turn(seconds, counts=False)
            order = list(runners.values())
            for _ in range(rounds):
                for runner in order:
                    runner.turn(seconds)
                order = order[1:] + order[:1]
        finally:
            for runner in runners.values():
                runner.process.communicate()
    for label, runner in runners.items():
        if runner.standing.failure and not may_fail:
            sys.exit(f"{label} failed: {runner.standing.failure}")
    return {label: runner.standing for label, runner in runners.items()}
