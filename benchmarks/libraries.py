"""A model with and without oneDNN, and where the time goes: `python -m benchmarks.libraries`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.accuracy import error, reference
from benchmarks.models import MODELS
from benchmarks.turns import Contestant, take_turns
from tensorkiln.runtime.model import executable_of

TARGETS = {"Without oneDNN": "llvm", "With oneDNN": "llvm -libs=dnnl"}
_WARM_UP_RUNS = 3
_BETWEEN = "In regions, between primitives (with the log)"
_OURS, _CALL, _TOTAL = "Our kernels", "The call from Python", "Total"


def logged_runs(package, feeds_path, threads, runs):
    """Prints a line of JSON after oneDNN's own lines for each run."""
    executable, feeds = executable_of(tk.load(package, int(threads))), dict(np.load(feeds_path))
    is_region = np.array([call.algorithm == "dnnl" for call in executable.manifest.calls])
    for _ in range(int(runs)):
        start = time.perf_counter()
        laps = executable.time_calls(feeds)[:, 0] / 1e6
        total = 1e3 * (time.perf_counter() - start)
        print(json.dumps([total, laps[is_region].sum(), laps[~is_region].sum()]), flush=True)


def account(package, feeds_path, threads, runs, folder):
    """Milliseconds by part in the median run, so that they add up, and the first run's total."""
    code = f"import sys, {__spec__.name} as b; b.logged_runs(*sys.argv[1:])"
    arguments = map(str, (package, feeds_path, threads, _WARM_UP_RUNS + runs))
    with (folder / "log").open("w") as log:  # A pipe's reader would need a core.
        environment = os.environ | {"ONEDNN_VERBOSE": "1"}
        command = [sys.executable, "-c", code, *arguments]
        subprocess.run(command, stdout=log, env=environment, check=True)
    accounts, parts = [], Counter()
    for line in (folder / "log").read_text().splitlines():
        if ",exec,cpu," in line:
            kind, *_, milliseconds = line.partition(",exec,cpu,")[2].split(",")
            parts[f"oneDNN's {kind}"] += float(milliseconds)
        elif line.startswith("["):
            total, regions, ours = json.loads(line)
            if not parts:
                sys.exit("oneDNN logged no primitive, so there is nothing to account for.")
            rest = {_BETWEEN: regions - parts.total(), _OURS: ours, _CALL: total - regions - ours}
            accounts.append(dict(parts.most_common()) | rest | {_TOTAL: total})
            parts = Counter()
    steady = sorted(accounts[_WARM_UP_RUNS:], key=lambda each: each[_TOTAL])
    return steady[len(steady) // 2], accounts[0][_TOTAL]


def compare(entry, threads, rounds, folder):
    model, feeds = entry.path(), entry.feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    expected = reference(model, feeds)
    contestants = {}
    for number, (label, target) in enumerate(TARGETS.items()):
        package = folder / f"{number}.tkm"
        tk.compile(model, f"{target} -num-cores={threads}", shapes).save(package)
        contestants[label] = Contestant("tensorkiln", package)
    results = {
        label: (np.median(each.times), each.mib, error(each.outputs, expected))
        for label, each in take_turns(contestants, feeds, threads, rounds).items()
    }
    np.savez(feeds_path := folder / "feeds.npz", **feeds)
    offloaded = contestants["With oneDNN"].model
    return results, *account(offloaded, feeds_path, threads, 5 * rounds, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50", choices=MODELS, metavar="NAME")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    entry = MODELS[options.name]
    with tempfile.TemporaryDirectory() as folder:
        results, parts, first = compare(entry, options.threads, options.rounds, Path(folder))

    print(f"| {entry.title}, {options.threads} thread(s) | ms | Peak MiB | Error |")
    print("|---|--:|--:|--:|")
    for label, (milliseconds, mebibytes, worst) in results.items():
        print(f"| {label} | {milliseconds:.2f} | {mebibytes:.0f} | {worst:.1e} |")
    print("\n| One run with oneDNN's log on | ms | Share |\n|---|--:|--:|")
    for part, milliseconds in parts.items():
        print(f"| {part} | {milliseconds:.2f} | {milliseconds / parts[_TOTAL]:.1%} |")
    print(f"\nThe first run, which makes the primitives and reorders weights, took {first:.0f} ms.")
    wrong = [label for label, (*_, worst) in results.items() if worst > entry.tolerance]
    sys.exit(f"Wrong answers: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
