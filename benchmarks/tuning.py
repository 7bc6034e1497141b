"""What tuning gains, and what it costs: `python -m benchmarks.tuning [PART...]`."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.accuracy import error
from benchmarks.models import MODELS
from benchmarks.turns import Contestant, take_turns
from tensorkiln.database.store import Database
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.kernel_tuner import KernelTuner
from tensorkiln.tuning.measurer import Candidate, Measurer, TimingGroup
from tensorkiln.tuning.search import SEARCHES
from tensorkiln.tuning.space import Space
from tensorkiln.tuning.tuned_model import TunedModel

TARGET, THREADS, LAUNCHES, ROUNDS = "llvm -num-cores=2", 2, 5, 3


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def shapes_of(name):
    return {key: array.shape for key, array in MODELS[name].feeds().items()}


def tuned_model_of(name, device, target=TARGET):
    return TunedModel(Path(MODELS[name].path()), tk.Target(target), device, shapes_of(name))


def race_packages(name, packages):
    """Each one's milliseconds, in processes of their own, after checking that they agree.

    Where a process's memory happens to lie moves its time by a few percent, so each has several.
    """
    contestants = {label: Contestant("tensorkiln", path) for label, path in packages.items()}
    feeds, times = MODELS[name].feeds(), {label: [] for label in packages}
    for _ in range(LAUNCHES):
        contestants = dict(reversed(contestants.items()))
        standings = take_turns(contestants, feeds, THREADS, ROUNDS)
        for label, standing in standings.items():
            times[label] += standing.times
    first, *others = (standing.outputs for standing in standings.values())
    assert all(error(other, first) <= MODELS[name].tolerance for other in others)
    table = np.array(list(times.values()))
    pace = table.mean(axis=0)  # Comparing within a round leaves out the machine's drift.
    return dict(zip(packages, np.median(table / pace, axis=1) * np.median(pace), strict=True))


def untuned_and_tuned(name, database, folder):
    packages = {"untuned": folder / "untuned.tkm", "tuned": folder / "tuned.tkm"}
    for path, records in zip(packages.values(), (None, database), strict=True):
        tk.compile(MODELS[name].path(), TARGET, shapes_of(name), records).save(path)
    return race_packages(name, packages).values()


def models(options, folder):
    """The whole command, and then a race of its own between the builds."""
    heading("Model", "Took, s", "Trials", "A minute", "Untuned, ms", "Tuned, ms", "Gain", "Kept")
    for name in options.models:
        command = [sys.executable, "-m", "tensorkiln", "tune", MODELS[name].path(), "--json"]
        command += ["--target", TARGET, "--input-shapes", json.dumps(shapes_of(name))]
        command += ["--database", folder / name, "--time-budget", str(options.seconds)]
        start = time.monotonic()
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        took, report = time.monotonic() - start, json.loads(text)
        (folder / name / "report.json").write_text(text)
        before, after = untuned_and_tuned(name, folder / name, folder)
        rate = 60 * report["trials"] / report["search_seconds"]
        times = f"{before:.2f}", f"{after:.2f}", f"{1 - after / before:.1%}"
        row(
            MODELS[name].title,
            f"{took:.0f}",
            report["trials"],
            f"{rate:.0f}",
            *times,
            report["kept"],
        )


def poor(algorithm, problem):
    """The least value of every decision: tiles of one vector, and no unrolling or prefetch."""
    offered = algorithm.space(problem, int)
    return {k: min(offered.get(k, [v])) for k, v in algorithm.default_decisions(problem).items()}


def time_tasks(tuned_model, build):
    (standing,) = tuned_model.race([build])
    seconds = standing.by_node(tuned_model.native)
    for task in tuned_model.tasks:
        task.seconds = sum(seconds[node] for node in task.nodes)
    return standing.seconds


def recovery(options, folder):
    """The kernel search alone, from poor decisions. It is never shown the default ones."""
    end, name = time.monotonic() + options.seconds, options.models[0]
    with LocalDevice() as device:
        tuned_model, database = (
            tuned_model_of(name, device),
            Database.open(folder / "poor", create=True),
        )
        measurer = Measurer(device, database, tuned_model.model_bytes)
        tuner = KernelTuner(measurer, tuned_model.tasks, SEARCHES["guided"](0), poor)
        assert all(map(tuner.prepare, tuner.states))
        start = time_tasks(tuned_model, tuned_model.build_native(database))
        while time.monotonic() < end and tuner.run_round():
            pass
    default, found = untuned_and_tuned(name, database.folder, folder)
    heading("Model", "Trials", "Poor start, ms", "Found, ms", "Default, ms", "Found / default")
    times = (f"{x:.2f}" for x in (start * 1e3, found, default, found / default))
    row(MODELS[name].title, measurer.trials, *times)


def searches(options, folder):
    """From poor decisions, on the costliest tasks: what each finds, over the default's time."""
    heading("Seed", "Trials", *(name.capitalize() for name in SEARCHES))
    with LocalDevice() as device:
        tuned_model = tuned_model_of(options.models[0], device)
        time_tasks(tuned_model, tuned_model.native)
        tasks = sorted(tuned_model.tasks, key=lambda task: -task.seconds)[:3]
        judge = Measurer(device, Database(), tuned_model.model_bytes)
        defaults = judge.build(Candidate(*task.choice, task.sizes) for task in tasks)
        weights = [task.seconds for task in tasks]
        # The tuner shares its trials out by what each task takes at the start.
        first = KernelTuner(judge, tasks, SEARCHES["random"](0), poor).states
        starts = judge.build(state.candidate(state.first) for state in first)
        times = judge.contest([TimingGroup(x, [y]) for x, y in zip(defaults, starts, strict=True)])
        for task, start in zip(tasks, starts, strict=True):
            task.seconds *= times[start].ratio
        for seed in range(options.seeds):
            found = []
            for search in SEARCHES.values():
                measurer = Measurer(device, Database(), tuned_model.model_bytes)
                tuner = KernelTuner(measurer, tasks, search(seed), poor)
                while measurer.trials < options.trials and tuner.run_round(
                    options.trials - measurer.trials
                ):
                    pass
                assert all(map(tuner.prepare, tuner.states))
                found.append([state.incumbent for state in tuner.states])
            groups = [
                TimingGroup(default, own) for default, *own in zip(defaults, *found, strict=True)
            ]
            records = judge.contest(groups)
            ratios = (np.average([records[x].ratio for x in own], weights=weights) for own in found)
            row(seed, options.trials, *(f"{ratio:.2f}" for ratio in ratios))


def overheads(options, folder):
    generator, search = random.Random(0), SEARCHES["guided"](0)
    with LocalDevice() as device:
        tuned_model, database = (
            tuned_model_of(options.models[0], device),
            Database.open(folder / "large", create=True),
        )
        time_tasks(tuned_model, tuned_model.native)
        tuner = KernelTuner(
            Measurer(device, database, tuned_model.model_bytes), tuned_model.tasks, search
        )
        for _ in range(4):
            tuner.run_round()
    anchored = [
        x
        for x in tuned_model.tasks
        if x.choice.algorithm in algorithms_of(x.choice.problem.target) and x.choice.problem.anchors
    ]
    points = [
        (x, Space(x.choice.problem, x.sizes).draw(generator)) for x in anchored for _ in range(20)
    ]
    fresh = {task: Space(task.choice.problem, task.sizes) for task in anchored}
    start = time.perf_counter()
    search.model.predict([fresh[task].features(point) for task, point in points])
    scoring = (time.perf_counter() - start) / len(points)

    file = database.folder / "database_tuning_record.json"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(generator.choices(lines, k=100_000)))
    start = time.perf_counter()
    count = len(Database.open(database.folder).records)
    opening = time.perf_counter() - start
    heading("What", "Time")
    row("Scoring a candidate", f"{scoring * 1e3:.2f} ms")
    row(f"Opening {count:,} records, {file.stat().st_size >> 20} MiB", f"{opening:.2f} s")


PARTS = {part.__name__: part for part in (models, recovery, searches, overheads)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--models", nargs="+", default=["resnet18", "mobilenet", "minilm"])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--trials", type=int, default=150, help="for each search and seed")
    parser.add_argument("--keep", type=Path, help="a folder to leave the databases in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts:
            PARTS[part](arguments, arguments.keep or Path(temporary))
