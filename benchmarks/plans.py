"""The graph tuner's plan against the simpler policies: `python -m benchmarks.plans [MODEL...]`."""

import argparse
import math
import tempfile
import time
from pathlib import Path

from benchmarks.models import MODELS
from benchmarks.tuning import TARGET, heading, race_packages, row, tuned_model_of
from tensorkiln.database.store import Database
from tensorkiln.runtime.package_file import write_package
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.tuner import Settings, Tuner


def compare(name, seconds, folder):
    """Every build has default schedules, and the plan is raced whether or not it would be kept.

    The prediction is its share of the default's predicted time, times the default's real time.
    """
    with LocalDevice() as device:
        tuned_model = tuned_model_of(name, device, f"{TARGET} -libs=dnnl")
        database, settings = Database.open(folder / name, create=True), Settings(graph_only=True)
        tuner = Tuner(
            tuned_model, device, database, settings, settings.make_search(), time.monotonic()
        )
        graph = tuner.graph_tuner()
        graph.measure(time.monotonic() + seconds, lambda *_: None)
        plan, _ = graph.plan(tuner.best_choices(graph, math.inf))
        share = plan.predicted_secs / graph.predicted_seconds(graph.untuned())
        builds = {
            "plan": tuned_model.build_plan(plan, database),
            "default": tuned_model.native,
            "alone": tuned_model.build_plan(graph.plan(graph.fastest_alone())[0], database),
            "offloaded": tuned_model.untuned,
        }
    for label, build in builds.items():
        write_package(build.package, folder / f"{label}.tkm")
    times = race_packages(name, {label: folder / f"{label}.tkm" for label in builds})
    algorithms = [call.algorithm for call in builds["plan"].package.manifest.calls]
    row(
        MODELS[name].title,
        f"{graph.candidate_count - len(graph.unmeasured())} of {graph.candidate_count}",
        f"{graph.solving_seconds:.2f}{'' if plan.is_optimal else ', not proven'}",
        f"{algorithms.count('dnnl')} / {len(plan.conversions)}",
        *(f"{ms:.2f}" for ms in (share * times["default"], *times.values())),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["resnet50", "mobilenet", "densenet", "inception"]
    )
    parser.add_argument("--seconds", type=float, default=120, help="for measuring each model")
    parser.add_argument("--keep", type=Path, help="a folder to leave the databases in")
    arguments = parser.parse_args()
    latencies = ("Predicted", "Plan", "Default", "Fastest alone", "All offloaded")
    columns = ("Model", "Candidates measured", "Solving, s", "Offloaded / conversions")
    heading(*columns, *(f"{each}, ms" for each in latencies))
    with tempfile.TemporaryDirectory() as temporary:
        for model in arguments.models:
            compare(model, arguments.seconds, arguments.keep or Path(temporary))
