"""Lets text generators take turns, so that the machine's drift falls on all of them alike."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.turns import ending, environment_for

GENERATED = 64
SETTLE_SECONDS = 0.15
"""Thread pools spin after a call, and must have stopped before the next engine's turn."""


@dataclass
class Contestant:
    engine: str
    path: Path
    threads: int
    facts: dict
    """The `weight_bytes` that a token reads, and the `cache_bytes` of each position."""
    settings: dict = field(default_factory=dict)
    """Further arguments of the engine's function."""
    python: str = sys.executable


class _Runner:
    """Talks to one contestant's process, and keeps its record."""

    def __init__(self, contestant: Contestant, capacity: int) -> None:
        settings = {"path": contestant.path, "threads": contestant.threads, "capacity": capacity}
        command = [contestant.python, "-m", "benchmarks.decoder_engines", contestant.engine]
        command += [json.dumps(settings | contestant.settings, default=str)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment_for(None), bufsize=0, **pipes)
        self.record = dict(contestant.facts)
        self.record.update(self._answer())

    def _answer(self) -> dict:
        line = self.process.stdout.readline()
        answer = json.loads(line) if line else {"failure": ending(self.process.wait())}
        if "failure" in answer:
            self.record.update(answer)
            return {}
        return answer

    def ask(self, **request: object) -> dict:
        """Gives an empty answer once the engine has failed."""
        if "failure" in self.record:
            return {}
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{json.dumps(request)}\n".encode())
        return self._answer()

    def turn(self, **request: object) -> None:
        if answer := self.ask(count=GENERATED, **request):
            self.record.setdefault("decode_rates", []).append(GENERATED / answer["decode_s"])
            self.record.setdefault("tokens", answer["tokens"])
            self.record["peak_bytes"] = answer["peak_bytes"]
            if "prompt" in request:
                rate = len(request["prompt"]) / answer["prompt_s"]
                self.record.setdefault("prompt_rates", []).append(rate)
        time.sleep(SETTLE_SECONDS)

    def close(self) -> None:
        self.process.communicate()


def take_turns(
    contestants: dict[str, Contestant],
    prompt: list[int],
    turns: int,
    rereads: bool,
    after_round: Callable[[], object] = lambda: None,
) -> dict[str, dict]:
    """Gives each contestant's record, which holds a `failure` or each turn's tokens a second.

    With `rereads` each turn starts from the prompt. Otherwise it goes on from the turn before.
    """
    # The prompt gives one token, and a second warms decoding up.
    capacity = len(prompt) + 2 + GENERATED * (1 if rereads else turns)
    with ExitStack() as stack:
        runners = {}
        for label, contestant in contestants.items():
            runners[label] = stack.enter_context(closing(_Runner(contestant, capacity)))
            runners[label].ask(prompt=prompt, count=1)
        time.sleep(SETTLE_SECONDS)
        order = list(runners.values())
        for _ in range(turns):
            for runner in order:
                runner.turn(**{"prompt": prompt} if rereads else {})
            after_round()
            order = order[1:] + order[:1]
    return {label: runner.record | {"capacity": capacity} for label, runner in runners.items()}


def first_tokens(
    contestants: dict[str, Contestant], prompt: list[int], turns: int
) -> dict[str, dict]:
    """Gives each contestant's `seconds` from starting Python to its first token, or a `failure`."""
    records = {label: {"seconds": []} for label in contestants}
    for _ in range(turns):
        for label, contestant in contestants.items():
            start = time.perf_counter()
            with closing(_Runner(contestant, len(prompt) + GENERATED)) as runner:
                if runner.ask(prompt=prompt, count=0):
                    records[label]["seconds"].append(time.perf_counter() - start)
                else:
                    records[label]["failure"] = runner.record["failure"]
    return records
