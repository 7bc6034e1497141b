"""`run`, `bench` and `profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.files import atomic_write
from tensorkiln.cli import reports
from tensorkiln.cli.check import DEFAULT_TOLERANCE, compare, reference_outputs
from tensorkiln.base.npz import write_npz
from tensorkiln.cli.options import (
    FAILED_CHECK,
    DatabaseOption,
    InputsOption,
    JsonOption,
    ModelArgument,
    ShapesOption,
    TargetOption,
    ThreadsOption,
    check_destination,
    publish,
    shapes_of,
)
from tensorkiln.cli.profile import chrome_trace, profile_session, show_profile
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import open_session, refuse_for_package
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.cli.timing import summarise, time_runs
from tensorkiln.hub import local_path
from tensorkiln.runtime.model import executable_of
from tensorkiln.runtime.package_file import is_package


def run(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    inputs: InputsOption = None,
    outputs: Annotated[
        Path | None, typer.Option("--outputs", "-o", help="An .npz file to write the outputs to.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Compare with ONNX Runtime, or else with onnx.reference."),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(help=f"The largest error that --check allows. Default: {DEFAULT_TOLERANCE}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a model, and show its outputs' shapes and its latency."""
    shapes, tolerance = shapes_of(input_shapes), _tolerance(tolerance, check)
    path = local_path(model)
    if is_package(path):
        refuse_for_package(path, {"--check": check})
    if outputs is not None:
        check_destination(outputs, path, inputs)

    session = open_session(path, target, threads, shapes, inputs, database, may_emulate=True)
    results = session.model.run(session.feeds)
    names = [spec.name for spec in session.model.outputs]
    times = time_runs(session.model, session.feeds, at_least=1, seconds=0.2)
    report: Report = {
        "outputs": [
            {"name": name, "dtype": result.dtype.name, "shape": result.shape}
            for name, result in zip(names, results, strict=True)
        ],
        "latency_ms": summarise(times)["median"],
        "runs": len(times),
        "threads": executable_of(session.model).threads,
        **({"emulated": True} if session.is_emulated else {}),
    }
    if check:
        reference, expected = reference_outputs(path, session.feeds)
        for entry, result, wanted in zip(report["outputs"], results, expected, strict=True):
            entry.update(asdict(compare(result, wanted, tolerance)))
        passed = not any(entry["mismatch"] for entry in report["outputs"])
        report["check"] = {"reference": reference, "tolerance": tolerance, "passed": passed}
    if outputs is not None:
        write_npz(outputs, dict(zip(names, results, strict=True)))
    publish(report, reports.show_run, as_json)
    if check and not report["check"]["passed"]:
        raise typer.Exit(FAILED_CHECK)


def bench(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    inputs: InputsOption = None,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 3,
    repeat: Annotated[
        int | None,
        typer.Option(min=1, help="Timed runs. Default: as many as fill 2 s, and at least 10."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's latency."""
    shapes = shapes_of(input_shapes)
    session = open_session(local_path(model), target, threads, shapes, inputs, database)
    time_runs(session.model, session.feeds, at_least=warmup)
    at_least, seconds = (10, 2) if repeat is None else (repeat, 0)
    with progress_bar() as progress:
        times = time_runs(
            session.model, session.feeds, at_least=at_least, seconds=seconds, progress=progress
        )
    report = {
        "latency_ms": summarise(times),
        "runs": len(times),
        "threads": executable_of(session.model).threads,
    }
    publish(report, reports.show_bench, as_json)


def profile(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    inputs: InputsOption = None,
    repeat: Annotated[
        int | None,
        typer.Option(min=1, help="Timed runs. Default: as many as fill 1 s, and at least 5."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="A Chrome trace to write, which Perfetto opens.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure each kernel, against what this machine can do."""
    shapes, path = shapes_of(input_shapes), local_path(model)
    if trace is not None:
        check_destination(trace, path, inputs)
    session = open_session(path, target, threads, shapes, inputs, database)
    report = profile_session(session, *((5, 1) if repeat is None else (repeat, 0)))
    if trace is not None:
        with atomic_write(trace) as file:
            file.write(json.dumps(chrome_trace(report)).encode())
    publish(report, show_profile, as_json)


def _tolerance(given: float | None, check: bool) -> float:
    if given is None:
        return DEFAULT_TOLERANCE
    if not check:
        raise TensorkilnError("--tolerance has no effect without --check.")
    if not 0 <= given < float("inf"):
        raise TensorkilnError(f"--tolerance takes a finite number, 0 or more, not {given}.")
    return given
