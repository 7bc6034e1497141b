"""Measures a model's latency as a caller from Python sees it."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.runtime.model import Model


def time_runs(
    model: Model,
    feeds: Mapping[str, Array],
    *,
    at_least: int,
    seconds: float = 0,
    progress: Callable[[str, int, int], None] | None = None,
) -> list[float]:
    """The milliseconds of each of `at_least` runs, and of more until `seconds` have passed."""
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
