"""Defines what a device is asked to run, and what it answers. `execute` is the device's side."""

from __future__ import annotations

import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base import host
from tensorkiln.base.dtypes import Array
from tensorkiln.export.emulated import open_executable
from tensorkiln.runtime.executable import Runnable
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.memory import weight_memory

_SETTLE_SECONDS = 0.004
"""A model's threads spin for a while after a call, and must sleep before another's turn."""
_FLUSH_BYTES = 128 << 20
_NOISE_BYTES = 1 << 20


@dataclass(frozen=True)
class Timing:
    """Says how packages are timed, in turns.

    A turn has untimed runs, and then at least `runs` and `seconds`.
    """

    turns: int = 1
    warmup: int = 1
    runs: int = 1
    seconds: float = 0
    flush: bool = False
    """Whether to empty the caches before each run."""


@dataclass(frozen=True)
class Noise:
    """Stands in for weights whose values do not matter, so that none are packed or sent."""

    size: int
    patches: tuple[tuple[int, bytes], ...] = ()
    """The offset and content of those that do."""


@dataclass(frozen=True)
class Trial:
    """Tells a device which packages to run, on what inputs, and how to time them."""

    packages: tuple[Package, ...]
    feeds: Mapping[str, Array]
    threads: int | None
    limit: float | None
    """The seconds after which it is taken to hang."""
    timing: Timing | None = None
    keep_outputs: bool = False
    noise: Noise | None = None


@dataclass
class Result:
    """Holds what a trial found for one package."""

    threads: int
    outputs: list[Array] = field(default_factory=list)
    turns: list[list[float]] = field(default_factory=list)
    """The seconds of each run, as a caller from Python sees them."""
    clocks: list[Array] = field(default_factory=list)
    """For each run, a row of nanoseconds and launches for each of the manifest's calls."""

    @property
    def laps(self) -> Array:
        """Gives the seconds, by run and by call."""
        return np.asarray(np.maximum(np.array(self.clocks)[:, :, 0], 1) / 1e9)


@dataclass(frozen=True)
class TrialFailure:
    message: str
    is_users: bool = False
    """Whether the code refused its inputs, and did not crash or hang."""


Outcome: TypeAlias = list[Result] | TrialFailure


def execute(job: bytes) -> bytes:
    """Runs a pickled trial, in a process that may be lost, and returns its pickled results.

    The pickles never leave our own processes and workers.
    """
    trial: Trial = pickle.loads(job)
    threads = trial.threads or host.usable_cores()
    executables = [open_executable(_with_weights(x, trial.noise), threads) for x in trial.packages]
    results = [Result(threads) for _ in executables]
    for executable, result in zip(executables, results, strict=True):
        if trial.keep_outputs:
            plain, executable.allocate = executable.allocate, _poisoned
            result.outputs = executable.run(trial.feeds)
            executable.allocate = plain
    for _ in range(trial.timing.turns if trial.timing else 0):
        for executable, result in zip(executables, results, strict=True):
            assert trial.timing
            _take_turn(executable, trial.feeds, trial.timing, result)
            time.sleep(_SETTLE_SECONDS if len(executables) > 1 else 0)
    return pickle.dumps(results)


def _take_turn(
    executable: Runnable, feeds: Mapping[str, Array], timing: Timing, result: Result
) -> None:
    for _ in range(timing.warmup):
        executable.run(feeds)
    times, deadline = list[float](), time.perf_counter() + timing.seconds
    while len(times) < timing.runs or time.perf_counter() < deadline:
        if timing.flush:
            np.add(_flush_buffer(), 1, out=_flush_buffer())
        start = time.perf_counter()
        clock = executable.time_calls(feeds)
        times.append(time.perf_counter() - start)
        result.clocks.append(clock)
    result.turns.append(times)


def _poisoned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an array with every bit set, which is NaN in every float type and no valid bool."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF
    return array


def _with_weights(package: Package, noise: Noise | None) -> Package:
    """Gives a package its weights, or noise, in memory like that of a model just compiled."""
    if noise is None:
        weights = weight_memory(package.weights.nbytes)
        weights[:] = package.weights
        return replace(package, weights=weights)
    weights = _noise(1 << max(noise.size, _NOISE_BYTES).bit_length())[: noise.size]
    if noise.patches:
        shared, weights = weights, weight_memory(noise.size)
        weights[:] = shared
    for offset, content in noise.patches:
        weights[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
    return replace(package, weights=weights)


@cache
def _noise(size: int) -> Array:
    pattern = np.random.default_rng(0).standard_normal(_NOISE_BYTES // 4, np.float32) / 16
    block = weight_memory(size)
    block.reshape(-1, _NOISE_BYTES)[:] = pattern.view(np.uint8)
    return block


@cache
def _flush_buffer() -> Array:
    return np.zeros(_FLUSH_BYTES // 8, np.int64)
