"""What is paid apart from kernels: `python -m benchmarks.overheads`."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import numpy as np

import tensorkiln as tk
from benchmarks.models import MODELS
from tests.support.models import Fed, random, single_node


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def one_node_compiles():
    """Each shape is new, so no kernel comes from the cache."""
    cases = {
        "Relu": lambda n: single_node("Relu", Fed(random(n, 100))),
        "Softmax": lambda n: single_node("Softmax", Fed(random(n, 100))),
        "MatMul": lambda n: single_node("MatMul", Fed(random(6 * n, 64)), random(64, 64)),
    }
    tk.compile(cases["Relu"](1)[0])
    for name, case in cases.items():
        models = [case(n)[0] for n in range(2, 11)]
        taken = median(seconds(lambda model=model: tk.compile(model)) for model in models)
        yield f"Compiling one {name} in a warm process", f"{1e3 * taken:.0f} ms"


def one_node_call():
    model, feeds = single_node("Relu", Fed(np.ones(16, np.float32)))
    run = tk.compile(model).run
    taken = median(timeit.repeat(lambda: run(feeds), number=10_000, repeat=9)) / 10_000
    yield "Calling a one-node model", f"{1e6 * taken:.1f} µs"


def loading_and_idling(folder):
    for name in ("resnet18", "minilm"):
        entry, package = MODELS[name], folder / "model.tkm"
        feeds = entry.feeds()
        model = tk.compile(entry.path(), input_shapes={n: x.shape for n, x in feeds.items()})
        model.save(package)
        command = [
            sys.executable,
            "-c",
            "import sys, tensorkiln; tensorkiln.load(sys.argv[1])",
            package,
        ]
        taken = median(seconds(lambda c=command: subprocess.run(c, check=True)) for _ in range(5))
        yield f"Starting Python and loading {entry.title}", f"{taken:.2f} s"
    model.run(feeds)
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(1)
    yield (
        "CPU time in the second from 50 ms after a call",
        f"{1e3 * (time.process_time() - before):.2f} ms",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TENSORKILN_CACHE_DIR"] = temporary
        os.environ["TENSORKILN_PACKAGE_CACHE_MIB"] = "0"  # A compile is timed, and not a load.
        print("| What | Median |\n|---|--:|")
        for rows in (one_node_compiles(), one_node_call(), loading_and_idling(Path(temporary))):
            for what, figure in rows:
                print(f"| {what} | {figure} |", flush=True)
