"""Measures a model's latency as a caller from Python sees it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DeviceError
from tensorkiln.cli.sources import Prepared, open_session
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.model import Model, executable_of
from tensorkiln.tuning.cluster_address import Cluster


class Runs(NamedTuple):
    warmup: int
    at_least: int
    seconds: float


@dataclass(frozen=True)
class Measured:
    manifest: Manifest
    names: list[str]
    outputs: list[Array]
    feeds: Mapping[str, Array]
    times: list[float]
    threads: int
    is_emulated: bool = False


def measure(
    prepare: Callable[[], Prepared],
    threads: int | None,
    cluster: Cluster | None,
    runs: Runs,
    may_emulate: bool = False,
) -> Measured:
    """Times a model, here or on a cluster's worker. The outputs are the first warm-up run's."""
    if cluster:
        return _measure_remotely(prepare, threads, cluster, runs)
    session = open_session(prepare(), threads, may_emulate)
    model, feeds = session.model, session.feeds
    outputs = model.run(feeds) if runs.warmup else []
    time_runs(model, feeds, at_least=runs.warmup - 1)
    with progress_bar() as progress:
        times = time_runs(
            model, feeds, at_least=runs.at_least, seconds=runs.seconds, progress=progress
        )
    names = [spec.name for spec in model.outputs]
    runner = executable_of(model)
    return Measured(
        runner.manifest, names, outputs, feeds, times, runner.threads, session.is_emulated
    )


def _measure_remotely(
    prepare: Callable[[], Prepared],
    threads: int | None,
    cluster: Cluster,
    runs: Runs,
) -> Measured:
    from tensorkiln.tuning.cluster import open_device
    from tensorkiln.tuning.trial import Timing, Trial

    with open_device(cluster) as device:  # A wrong address is better found before the compile.
        prepared = prepare()
        package, manifest = prepared.package, prepared.package.manifest
        if reason := device.lacks(manifest.architecture, manifest.cpu_features):
            raise DeviceError(f"{reason}. {device.advice}")
        feeds = prepared.feeds()
        timing = Timing(1, max(runs.warmup - 1, 0), runs.at_least, runs.seconds)
        trial = Trial((package,), feeds, threads or manifest.threads, None, timing, runs.warmup > 0)
        (result,) = device.results(trial)
    names, times = [spec.name for spec in manifest.outputs], [1e3 * x for x in result.turns[0]]
    return Measured(manifest, names, result.outputs, feeds, times, result.threads)


def time_runs(
    model: Model,
    feeds: Mapping[str, Array],
    *,
    at_least: int,
    seconds: float = 0,
    progress: Callable[[str, int, int], None] | None = None,
) -> list[float]:
    """Returns the milliseconds of each of `at_least` runs, and of more until `seconds` pass."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.run(feeds)
        times.append(1000 * (time.perf_counter() - start))
        if progress is not None and len(times) <= at_least:
            progress("Timing", len(times), at_least)
    return times


def summarise(times: list[float]) -> dict[str, float]:
    return {
        "median": float(np.median(times)),
        "min": min(times),
        "mean": float(np.mean(times)),
        "p90": float(np.percentile(times, 90)),
        "max": max(times),
    }
