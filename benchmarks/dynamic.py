"""MiniLM compiled once for every size, against a build for each: `python -m benchmarks.dynamic`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.models import MODELS
from benchmarks.turns import Contestant, take_turns

TARGET, THREADS, ROUNDS = "llvm -num-cores=2", 2, 11


def main(folder):
    model = MODELS["minilm"].path()
    files = {"dynamic": folder / "dynamic.tkm", "exact": folder / "exact.tkm"}
    tk.compile(model, TARGET).save(files["dynamic"])
    print("| Batch | Length | Dynamic, ms | Exact, ms | Ratio |\n|--:|--:|--:|--:|--:|")
    for batch in (1, 8):
        for length in (7, 50, 128, 300):
            feeds = replace(MODELS["minilm"], open_sizes=(batch, length)).feeds()
            tk.compile(model, TARGET, {name: x.shape for name, x in feeds.items()}).save(
                files["exact"]
            )
            contestants = {label: Contestant("tensorkiln", file) for label, file in files.items()}
            standings = take_turns(contestants, feeds, THREADS, ROUNDS)
            times = np.array([standings[label].times for label in files])
            (dynamic, exact), ratio = np.median(times, axis=1), np.median(times[0] / times[1])
            print(
                f"| {batch} | {length} | {dynamic:.2f} | {exact:.2f} | {ratio:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
