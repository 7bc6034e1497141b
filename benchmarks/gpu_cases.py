"""What both sides of the race on a GPU share: the cases, the clock and the file of results.

It needs only NumPy, since torch may live in another Python than Tensorkiln.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

MODELS = ("ResNet-50", "BERT-base", "ViT-B-16")
BATCHES = (1, 32)
TOLERANCES = {"float32": 1e-4, "fast": 2e-3, "float16": 2e-3}
"""By precision. `fast` is float32 with `-precision=fast`, against torch with TF32."""
WARM_UP_SECONDS, TIMED_SECONDS, LEAST_RUNS = 0.1, 0.4, 5


class Case(NamedTuple):
    model: str
    batch: int
    precision: str

    def __str__(self):
        return f"{self.model},{self.batch},{self.precision}"

    @classmethod
    def parse(cls, text):
        model, batch, precision = text.split(",")
        return cls(model, int(batch), precision)

    @property
    def exported(self):
        """The case whose file this one uses."""
        return self._replace(precision="float32") if self.precision == "fast" else self

    def path(self, suffix):
        return Path(os.environ["GPU_RACE_SCRATCH"]) / f"{self}{suffix}"


def record(case, contestant, **facts):
    """Appends a line in one write, which keeps those of several processes apart."""
    line = json.dumps({"case": str(case), "contestant": contestant, **facts})
    with Path(os.environ["GPU_RACE_RESULTS"]).open("a") as results:
        results.write(line + "\n")


def error_of(result, expected):
    assert result.shape == expected.shape, f"{result.shape} is not {expected.shape}"
    return float(np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max())


def wait_for_turn():
    """Says that this process is ready to be timed, and waits until nothing else runs."""
    Path(os.environ["GPU_RACE_READY"]).touch()
    if not sys.stdin.readline():
        sys.exit("The race ended before this turn.")


def median_milliseconds(run, synchronise):
    """Each time runs from the call until the GPU is idle again."""

    def times(seconds, least):
        taken, end = [], time.perf_counter() + seconds
        while len(taken) < least or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            synchronise()
            taken.append(time.perf_counter() - start)
        return taken

    times(WARM_UP_SECONDS, 2)
    return 1e3 * statistics.median(times(TIMED_SECONDS, LEAST_RUNS))
