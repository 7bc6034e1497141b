"""Runs trials on a device: in a child process here, or on a cluster's workers."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from tensorkiln.assemble import worker_main
from tensorkiln.assemble.workers import TimeLimitError, Worker
from tensorkiln.base import host
from tensorkiln.base.errors import DeviceError, TensorkilnError
from tensorkiln.base.target import Target
from tensorkiln.export import qemu
from tensorkiln.tuning.trial import Outcome, Result, Trial, TrialFailure, execute


@dataclass(frozen=True)
class Hardware:
    name: str
    architecture: str
    features: frozenset[str]
    cores: int

    @classmethod
    def here(cls, name: str = "This machine") -> Hardware:
        return cls(name, host.architecture(), host.cpu_features(), host.usable_cores())

    def lacks(self, architecture: str, features: Sequence[str], cores: int) -> str | None:
        if architecture != self.architecture:
            return f"{self.name} is {self.architecture}, and the target is {architecture}"
        if missing := sorted(set(features) - self.features):
            return f"{self.name} lacks the target's CPU features {', '.join(missing)}"
        if cores > self.cores:
            return f"{self.name} has {self.cores} usable cores, and the target has {cores}"
        return None


class Device(ABC):
    """Stands for one or more equal machines, each of which runs one trial at a time."""

    hardware: Sequence[Hardware]
    advice: str
    """What to do about a target that it cannot run."""

    @abstractmethod
    def run(self, trials: Sequence[Trial]) -> list[Outcome]:
        """Runs the trials and waits for them all, so that nothing compiles while they are timed."""

    @abstractmethod
    def close(self) -> None: ...

    def lacks(self, architecture: str, features: Sequence[str], cores: int = 1) -> str | None:
        """Says why such code cannot run here on so many cores, or returns None if it can."""
        reasons = (each.lacks(architecture, features, cores) for each in self.hardware)
        return next(filter(None, reasons), None)

    def emulates(self, architecture: str) -> bool:
        """Says whether it can give such code's results, though not its times."""
        return False

    def require(self, target: Target) -> None:
        if reason := self.lacks(target.cpu.architecture, target.cpu.features, target.cores):
            raise DeviceError(f"{reason}. {self.advice}")

    def results(self, trial: Trial) -> list[Result]:
        """Runs a trial that has to succeed, and raises `DeviceError` if it does not."""
        (outcome,) = self.run([trial])
        if isinstance(outcome, TrialFailure):
            raise DeviceError(outcome.message if outcome.is_users else f"The run {outcome.message}")
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


class LocalDevice(Device):
    advice = "Measure on a machine that can run it, with --cluster and --device-key."

    def __init__(self) -> None:
        self.hardware = [Hardware.here()]
        self._worker: Worker | None = None

    def run(self, trials: Sequence[Trial]) -> list[Outcome]:
        replies = (self.attempt(pickle.dumps(trial), trial.limit) for trial in trials)
        return [
            reply if isinstance(reply, TrialFailure) else pickle.loads(reply) for reply in replies
        ]

    def emulates(self, architecture: str) -> bool:
        if not architecture == qemu.ARCHITECTURE != host.architecture():
            return False
        try:
            return bool(qemu.qemu_command(()))
        except TensorkilnError:
            return False

    def attempt(self, job: bytes, seconds: float | None) -> bytes | TrialFailure:
        self._worker = self._worker or Worker()
        try:
            self._worker.send(worker_main.name_of(execute), job, seconds)
            reply = self._worker.receive()
        except BaseException:
            self.close()
            raise
        if isinstance(reply, bytes):
            return reply
        if isinstance(reply, TensorkilnError):
            return TrialFailure(str(reply), is_users=True)
        self.close()  # A kernel that went wrong may have written anywhere in that process.
        return TrialFailure(
            f"{'hung' if isinstance(reply, TimeLimitError) else 'crashed'}: {reply}"
        )

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
