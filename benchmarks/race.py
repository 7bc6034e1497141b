"""Races Tensorkiln against ONNX Runtime and OpenVINO: `python -m benchmarks.race [NAME ...]`."""

import argparse
import json
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import tensorkiln as tk
from benchmarks.accuracy import NARROW_TOLERANCE, error, reference
from benchmarks.chart import write_chart
from benchmarks.compiling import CompileError, timed_compile
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.peers import peers
from benchmarks.report import faults, report
from benchmarks.turns import Contestant, take_turns
from tensorkiln.runtime.package_file import read_package
from tensorkiln.tuning.roofline import measure_roofline

FAST = "-precision=fast"
TURN_SECONDS = 0.3


def builds(entry, target):
    """Gives the file, the target and the tolerance of each of our builds, by name."""
    found = {"tensorkiln": (entry.path(), target, entry.tolerance)}
    if not entry.is_quantised:
        found["fast"] = entry.path(), f"{target} {FAST}", NARROW_TOLERANCE
    if entry.float16_twin:
        found["float16"] = entry.float16_twin(), target, NARROW_TOLERANCE
    return found


def race(entry, target, rounds, folder, with_peers=True):
    """Gives a record for each contestant. It holds either a `failure`, or `ms` and `error`."""
    model, feeds = entry.path(), entry.feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    target, expected = f"{target} -num-cores={entry.threads}", reference(model, feeds)

    records, contestants = {}, {}
    for name, (file, own_target, tolerance) in builds(entry, target).items():
        package = folder / f"{name}.tkm"
        build = partial(timed_compile, file, package, folder / name, own_target, shapes)
        records[name] = record = {"target": own_target, "tolerance": tolerance}
        try:
            record["cold_s"] = build()
            if with_peers and name == "tensorkiln":
                record["cached_s"] = build()
        except CompileError as failure:
            record["failure"] = str(failure)
            continue
        record |= _package_facts(package)
        contestants[name] = Contestant("tensorkiln", package)

    result = {"title": entry.title, "note": entry.note, "records": records}
    measure_peak = partial(measure_roofline, tk.Target(target).cpu, entry.threads)
    if with_peers:
        contestants |= peers(model, shapes, folder)
        before = measure_peak()
    standings = take_turns(contestants, feeds, entry.threads, rounds, TURN_SECONDS, may_fail=True)
    if with_peers:
        result["peak_flops"] = max(before.flops_per_second, measure_peak().flops_per_second)
    for name, standing in standings.items():
        # A peer that chooses its own precision has promised no tolerance.
        tolerance = None if name == "openvino-installed" else entry.tolerance
        records.setdefault(name, {"tolerance": tolerance}).update(_outcome(standing, expected))
    if "error" in records.get("float16", ()):
        # Rounding the weights costs an error that no engine can undo.
        exact = reference(entry.float16_twin(), feeds)
        records["float16"]["file_error"] = error(exact, expected)
        records["float16"]["engine_error"] = error(standings["float16"].outputs, exact)
    return result


def _package_facts(path):
    package = read_package(path)
    operations = [call.operations for call in package.manifest.calls]
    total = None if None in operations else sum(operations)
    return {"weight_bytes": package.weights.nbytes, "operations": total}


def _outcome(standing, expected):
    if standing.failure:
        return {"failure": standing.failure}
    measured = {"ms": median(standing.times), "turns": standing.times, "mib": standing.mib}
    return standing.facts | measured | {"error": error(standing.outputs, expected)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--target", default="llvm", help='of all our builds: "llvm -mcpu=haswell"')
    parser.add_argument("--no-peers", action="store_true", help="race only our own builds")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args(arguments)
    entries = entries_named(options.names, parser)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        tk.Target(options.target)
    except tk.TensorkilnError as failure:
        parser.error(str(failure))

    options.output.mkdir(parents=True, exist_ok=True)
    results = []
    for entry in entries:
        print(f"Racing {entry.title}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results.append(
                race(entry, options.target, options.rounds, Path(folder), not options.no_peers)
            )
        (options.output / "results.json").write_text(json.dumps(results, indent=2))
        (options.output / "results.md").write_text(text := report(results, options.target))
    print(text)
    if find_spec("matplotlib"):
        write_chart(results, options.output / "results.svg")
    else:
        print("No chart: install the dependency group `bench`.", file=sys.stderr)
    return "\n".join(faults(results, ours_only=True)) or 0


if __name__ == "__main__":
    sys.exit(main())
