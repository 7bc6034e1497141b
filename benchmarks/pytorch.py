"""Races `torch.compile(backend="tensorkiln")`: `python -m benchmarks.pytorch [NAME ...]`.

The others are our build of the model's ONNX file, eager PyTorch, and Inductor with freezing. It
needs the dependency group `export-models`, an installed Tensorkiln, and g++ for Inductor.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import tensorkiln as tk
from benchmarks.accuracy import error, reference
from benchmarks.models import FOLDER, MODELS
from benchmarks.race import TURN_SECONDS
from benchmarks.turns import Contestant, take_turns

NAMES = ("resnet50", "minilm", "vit")
TITLES = {
    "backend": "Our backend",
    "onnx": "Our ONNX build",
    "eager": "Eager",
    "inductor": "Inductor",
}


def race(name, target, rounds, folder):
    """Gives each contestant's median milliseconds, its turns and its error."""
    entry = MODELS[name]
    feeds, target = entry.feeds(), f"{target} -num-cores={entry.threads}"
    shapes = {key: array.shape for key, array in feeds.items()}
    tk.compile(entry.path(), target, shapes).save(package := folder / "model.tkm")
    ours = {"backend": "tensorkiln", "options": {"target": target}}
    contestants = {
        "backend": Contestant("pytorch", name, ours),
        "onnx": Contestant("tensorkiln", package),
        "eager": Contestant("pytorch", name),
        "inductor": Contestant("pytorch", name, {"backend": "inductor"}),
    }
    standings = take_turns(contestants, feeds, entry.threads, rounds, TURN_SECONDS)
    expected = dict.fromkeys(standings, standings["eager"].outputs)
    expected["onnx"] = reference(entry.path(), feeds)
    return {
        label: {"ms": median(x.times), "turns": x.times, "error": error(x.outputs, expected[label])}
        for label, x in standings.items()
    }


def table(results):
    rows = [["Model", *TITLES.values(), "Time over ONNX build", "Speed over Inductor", "Error"]]
    rows.append(["---"] * len(rows[0]))
    for name, records in results.items():
        ms = {label: records[label]["ms"] for label in TITLES}
        ratios = ms["backend"] / ms["onnx"], ms["inductor"] / ms["backend"]
        cells = [*(f"{x:.1f} ms" for x in ms.values()), *(f"{x:.2f}" for x in ratios)]
        rows.append([MODELS[name].title, *cells, f"{records['backend']['error']:.0e}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--target", default="llvm", help="of both our builds")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no model {min(unknown)!r}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(FOLDER / "inductor"))
    options.output.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.names or NAMES:
        print(f"Racing {MODELS[name].title}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results[name] = race(name, options.target, options.rounds, Path(folder))
        (options.output / "pytorch.json").write_text(json.dumps(results, indent=2))
    print(table(results))
    faults = [
        f"{MODELS[name].title}: {TITLES[label]} has an error of {record['error']:.1e}"
        for name, records in results.items()
        for label, record in records.items()
        if record["error"] > MODELS[name].tolerance
    ]
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())
