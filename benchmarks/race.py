"""Races Tensorkiln against ONNX Runtime and OpenVINO: `python -m benchmarks.race [NAME ...]`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks import engine
from benchmarks.models import MODELS, SUITES
from benchmarks.report import PEERS, write_chart, write_table
from tensorkiln.runtime.package_file import read_package
from tensorkiln.tuning.roofline import measure_roofline


def timed_compile(model, package, cache, target, shapes=None):
    """The seconds that the whole command takes, from starting Python to the written package."""
    command = [
        sys.executable,
        "-m",
        "tensorkiln",
        "compile",
        model,
        "-o",
        package,
        "--target",
        target,
    ]
    if shapes:
        command += ["--input-shapes", " ".join(f"{n}:{list(shape)}" for n, shape in shapes.items())]
    environment, start = {**os.environ, "TENSORKILN_CACHE_DIR": str(cache)}, time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def race(entry, target, peers, rounds, folder):
    model, feeds, package = entry.path(), entry.feeds(), folder / "model.tkm"
    np.savez(feeds_path := folder / "feeds.npz", **feeds)
    target = f"{target} -num-cores={entry.threads}"
    arguments = model, package, folder, target, {name: array.shape for name, array in feeds.items()}
    result = {"title": entry.title, "tolerance": entry.tolerance}
    result |= {"cold_s": timed_compile(*arguments), "cached_s": timed_compile(*arguments)}
    expected = engine.onnxruntime(model, 1, None, optimised=False)(feeds)[0]
    measure_peak = partial(measure_roofline, tk.Target(target).cpu, entry.threads)
    before = measure_peak()

    files = {"tensorkiln": package, **dict.fromkeys(peers, model)}
    contestants = {name: (name, file, feeds_path, entry.threads) for name, file in files.items()}
    for name, turns in engine.take_turns(contestants, rounds).items():
        if turns:
            output = np.load(turns[0]["output"])
            same_shape = output.shape == expected.shape
            result[name] = {
                "ms": float(np.median([turn["ms"] for turn in turns])),
                "mib": turns[-1]["mib"],
                "error": float(
                    np.abs(output - expected).max() / np.abs(expected).max()
                    if same_shape
                    else np.inf
                ),
            }
    peak = max(before.flops_per_second, measure_peak().flops_per_second)
    operations = [call.operations for call in read_package(package).manifest.calls]
    rate = None if None in operations else sum(operations) / result["tensorkiln"]["ms"] * 1e3
    return result | {"peak_gflops": peak / 1e9, "peak_share": rate and rate / peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*SUITES, *MODELS])}")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    names = [name for word in options.names or ["headline"] for name in SUITES.get(word, [word])]
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    peers = [peer for peer in PEERS if find_spec(peer)]

    results = []
    for name in names:
        print(f"Racing {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results.append(race(MODELS[name], options.target, peers, options.rounds, Path(folder)))
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "results.json").write_text(json.dumps(results, indent=2))
    print(write_table(results, options.output / "results.md"))
    if find_spec("matplotlib"):
        write_chart(results, options.output / "results.svg")
    else:
        print("No chart: install the dependency group `bench`.", file=sys.stderr)
    wrong = [r["title"] for r in results if not r["tensorkiln"]["error"] <= r["tolerance"]]
    sys.exit(f"Wrong answers: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
