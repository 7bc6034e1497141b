"""Times models beside a busy process: `python -m benchmarks.busy_core [NAME ...]`.

The process spins on one core, which then gives the model about half of its time. With two threads,
a run that lost only that share would take 1.33 times as long.
"""

import argparse
import os
import signal
import subprocess
import sys
import time

import numpy as np

import tensorkiln as tk
from benchmarks.engine import onnxruntime_session
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.tuning import heading, row

THREADS, TURN_SECONDS, SETTLE_SECONDS = 2, 0.4, 0.15


def mean_seconds(run) -> float:
    """Takes a mean, as a median would hide the runs that wait for a descheduled thread."""
    run()
    count, start = 0, time.perf_counter()
    while time.perf_counter() < start + TURN_SECONDS:
        run()
        count += 1
    seconds = (time.perf_counter() - start) / count
    time.sleep(SETTLE_SECONDS)
    return seconds


def measure(entry, spinner: subprocess.Popen, rounds: int) -> list[str]:
    feeds = entry.feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    ours = tk.compile(entry.path(), input_shapes=shapes, threads=THREADS)
    theirs = onnxruntime_session(str(entry.path()), THREADS)
    runs = (lambda: ours.run(feeds), lambda: theirs.run(None, feeds))
    times = np.zeros((rounds, len(runs), 2))
    for turn, engine in np.ndindex(rounds, len(runs)):
        for position, state in enumerate((signal.SIGSTOP, signal.SIGCONT)):
            spinner.send_signal(state)
            times[turn, engine, position] = mean_seconds(runs[engine])
    spinner.send_signal(signal.SIGSTOP)
    medians = np.median(times, axis=0) * 1e3
    return [f"{alone:.1f}, {beside:.1f} ({beside / alone:.2f})" for alone, beside in medians]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    entries, cores = entries_named(options.names, parser), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:THREADS])
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(spinner.pid, cores[:1])
        spinner.send_signal(signal.SIGSTOP)
        heading("Model", *(f"{x}: alone, beside it, ms" for x in ("Tensorkiln", "ONNX Runtime")))
        for entry in entries:
            row(entry.title, *measure(entry, spinner, options.rounds))
    finally:
        spinner.kill()
        spinner.wait()


if __name__ == "__main__":
    main()
