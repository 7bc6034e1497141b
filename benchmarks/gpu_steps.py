"""Runs commands side by side, each under a time limit, so that an overrun loses nothing else."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field

GRACE_SECONDS = 6
"""What an interrupted command gets, in which pytest can still print its summary."""


@dataclass(eq=False)
class Step:
    name: str
    command: list
    seconds: float
    cores: int = 1
    after: "Step | None" = None
    is_pinned: bool = False
    """Whether it may see only its own cores, so that it starts no more workers than that."""
    log: str = "race.log"
    outcome: str = "not started"
    """Then "running", perhaps "ready" for its turn, and "passed", "failed" or "out of time"."""
    last_line: str = ""
    taken: float = 0
    held: list = field(default_factory=list)


class Runner:
    def __init__(self, folder, scratch, environment, cores, on_change):
        self.folder, self.scratch, self.environment = folder, scratch, environment
        self.free_cores, self.on_change = sorted(os.sched_getaffinity(0))[:cores], on_change
        self.processes, self.started = {}, {}

    def run(self, steps, deadline):
        """Starts the first steps that can start, until each has ended or is ready for its turn."""
        waiting, running = list(steps), []
        while waiting or running:
            running = [step for step in running if not self._has_stopped(step, deadline)]
            for step in list(waiting):
                if step.after in waiting or step.after in running:
                    continue
                if time.monotonic() > deadline or (step.after and step.after.outcome != "passed"):
                    waiting.remove(step)
                elif step.cores <= len(self.free_cores):
                    waiting.remove(step)
                    running.append(step)
                    self._start(step)
            time.sleep(0.05)

    def give_turn(self, step, seconds, deadline):
        if step.outcome != "ready" or time.monotonic() > deadline:
            return
        self._ready_file(step).unlink()
        step.outcome, step.seconds, self.started[step] = "running", seconds, time.monotonic()
        with suppress(BrokenPipeError):
            self.processes[step].stdin.write(b"go\n")
        while not self._has_stopped(step, deadline):
            time.sleep(0.05)

    def stop_all(self):
        for step in list(self.processes):
            self._end(step, "out of time")

    def _ready_file(self, step):
        return self.scratch / f"{step.name}.ready"

    def _output_file(self, step):
        return self.scratch / f"{step.name}.out"

    def _start(self, step):
        step.held, self.free_cores = self.free_cores[: step.cores], self.free_cores[step.cores :]
        pinning = ["taskset", "-c", ",".join(map(str, step.held))] * step.is_pinned
        step.outcome, self.started[step] = "running", time.monotonic()
        with self._output_file(step).open("w") as output:
            self.processes[step] = subprocess.Popen(
                [*pinning, *map(str, step.command)],
                env=self.environment | {"GPU_RACE_READY": str(self._ready_file(step))},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )

    def _has_stopped(self, step, deadline):
        process, now = self.processes[step], time.monotonic()
        limit = min(self.started[step] + step.seconds, deadline)
        is_interrupted = step.outcome == "out of time"
        if process.poll() is not None or now > limit + GRACE_SECONDS:
            has_ended = process.returncode is not None and not is_interrupted
            outcome = "failed" if process.returncode else "passed"
            self._end(step, outcome if has_ended else "out of time")
        elif self._ready_file(step).exists() and not is_interrupted:
            step.outcome = "ready"
        else:
            if now > limit and not is_interrupted:
                step.outcome = "out of time"
                process.send_signal(signal.SIGINT)
            return False
        step.taken += now - self.started[step]
        self.free_cores, step.held = self.free_cores + step.held, []
        self.on_change(step)
        return True

    def _end(self, step, outcome):
        process = self.processes.pop(step)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too.
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may linger.
            process.wait(1)
        process.stdin.close()
        output = self._output_file(step).read_text(errors="replace").strip()
        step.outcome, step.last_line = outcome, output.rpartition("\n")[2]
        with (self.folder / step.log).open("a") as log:
            log.write(f"=== {step.name}: {outcome}\n{output}\n\n")
