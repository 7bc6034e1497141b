"""Races this checkout against another: `python -m benchmarks.revisions OTHER [NAME ...]`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.accuracy import error, reference
from benchmarks.compiling import CompileError, timed_compile
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.race import TURN_SECONDS
from benchmarks.tuning import heading, row
from benchmarks.turns import ROOT, Contestant, take_turns


def copy_source(other, folder):
    """Copies the source of a checkout or a git revision into `folder`, and returns its `src`."""
    for source in (Path(other, "src"), Path(other)):
        if (source / "tensorkiln" / "__init__.py").is_file():
            return shutil.copytree(source / "tensorkiln", folder / "src" / "tensorkiln").parent
    command = ["git", "-C", ROOT, "archive", "--end-of-options", other, "src"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise ValueError(f"{other!r} is neither a checkout of Tensorkiln nor a git revision of it")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def compare(entry, sources, options, folder):
    """Gives each side's milliseconds by turn, its seconds by cold compile, and its worst error.

    Where a process's memory happens to lie moves its time, so each compile gets a new process.
    """
    model, feeds = entry.path(), entry.feeds()
    shapes = None if options.open_shapes else {name: x.shape for name, x in feeds.items()}
    target, expected = f"{options.target} -num-cores={entry.threads}", reference(model, feeds)
    times, seconds, errors = ({side: [] for side in sources} for _ in range(3))
    sides = {s: Contestant("tensorkiln", folder / f"{s}.tkm", source=sources[s]) for s in sources}
    for number in range(options.compiles):
        for side, each in sides.items():
            cache = folder / f"{side}{number}"
            seconds[side].append(
                timed_compile(model, each.model, cache, target, shapes, each.source)
            )
        standings = take_turns(sides, feeds, entry.threads, options.rounds, TURN_SECONDS)
        for side, standing in standings.items():
            assert Path(standing.facts["source"]).samefile(sources[side])
            times[side] += standing.times
            errors[side].append(error(standing.outputs, expected))
        sides = dict(reversed(sides.items()))
    times, seconds, errors = (np.array(list(each.values())) for each in (times, seconds, errors))
    return times, seconds, errors.max(axis=1)


def print_table(entries, sources, options):
    """Returns the titles of the models that failed to compile, or that either side got wrong."""
    columns = "Run, ms", "Run, this over other", "Cold compile, s", "Compile, this over other"
    print(f"Each pair of figures is {options.other} / this checkout.")
    heading("Model", *columns, "Error")
    ratios, faulty = [], []
    for entry in entries:
        try:
            with tempfile.TemporaryDirectory() as folder:
                times, seconds, errors = compare(entry, sources, options, Path(folder))
        except CompileError as failure:
            row(entry.title, f"failed: {str(failure).splitlines()[-1]}", *["-"] * len(columns))
            faulty.append(entry.title)
            continue
        ratios.append([np.median(this / other) for other, this in (times, seconds)])
        row(
            entry.title,
            "{:.2f} / {:.2f}".format(*np.median(times, axis=1)),
            f"{ratios[-1][0]:.3f}",
            "{:.1f} / {:.1f}".format(*np.median(seconds, axis=1)),
            f"{ratios[-1][1]:.2f}",
            "{:.0e} / {:.0e}".format(*errors),
        )
        if errors.max() > entry.tolerance:
            faulty.append(entry.title)
    if ratios:
        run, build = map(geometric_mean, zip(*ratios, strict=True))
        title = f"Geometric mean, {len(ratios)} of {len(entries)} models"
        row(title, "", f"{run:.3f}", "", f"{build:.2f}", "")
    return faulty


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="a git revision, or the folder of a checkout")
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--open-shapes", action="store_true", help="give neither side the shapes")
    parser.add_argument("--compiles", type=int, default=3, help="cold compiles for each side")
    parser.add_argument("--rounds", type=int, default=4, help="turns after each compile")
    options = parser.parse_intermixed_args(arguments)
    entries = entries_named(options.names, parser)
    if min(options.compiles, options.rounds) < 1:
        parser.error("--compiles and --rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        try:
            other = copy_source(options.other, Path(folder))
        except ValueError as failure:
            parser.error(str(failure))
        # Both are copies, so that an edit during the race changes neither.
        sources = {"other": other, "this": copy_source(ROOT, Path(folder, "this"))}
        faulty = print_table(entries, sources, options)
    return f"Failed or wrong: {', '.join(faulty)}" if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
