"""Races builds for every size against a build for each: `python -m benchmarks.dynamic`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.models import MODELS
from benchmarks.turns import Contestant, take_turns
from tests.support.models import Fed, random, single_node

TARGET, THREADS, ROUNDS = "llvm -num-cores=2", 2, 11
PRODUCTS = ((128, 128), (384, 1536), (1536, 384), (768, 3072), (4096, 4096))


def cells(model, feeds, folder, target=TARGET):
    """Returns the two times and their ratio, as the end of a table's row."""
    contestants = {}
    for label, shapes in (("dynamic", None), ("exact", {k: x.shape for k, x in feeds.items()})):
        tk.compile(model, target, shapes).save(file := folder / f"{label}.tkm")
        contestants[label] = Contestant("tensorkiln", file)
    standings = take_turns(contestants, feeds, THREADS, ROUNDS)
    times = np.array([standings[label].times for label in contestants])
    (dynamic, exact), ratio = np.median(times, axis=1), np.median(times[0] / times[1])
    return f"{dynamic:.3g} | {exact:.3g} | {ratio:.2f} |"


def one_row(folder):
    print("| Weights | Precision | Dynamic, ms | Exact, ms | Ratio |\n|--:|---|--:|--:|--:|")
    for depth, columns in PRODUCTS:
        row = Fed(random(1, depth), ("rows", depth))
        model, feeds = single_node("MatMul", row, random(depth, columns))
        for precision in ("full", "fast"):
            times = cells(model, feeds, folder, f"{TARGET} -precision={precision}")
            print(f"| {depth}x{columns} | {precision} | {times}", flush=True)


def minilm(folder):
    print("| Batch | Length | Dynamic, ms | Exact, ms | Ratio |\n|--:|--:|--:|--:|--:|")
    for batch, length in ((1, 1), (1, 7), (1, 50), (1, 128), (1, 300), (8, 7), (8, 128)):
        entry = replace(MODELS["minilm"], open_sizes=(batch, length))
        print(f"| {batch} | {length} | {cells(entry.path(), entry.feeds(), folder)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        one_row(Path(temporary))
        print()
        minilm(Path(temporary))
