"""Defines the commands `run`, `bench` and `profile`."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.npz import write_npz
from tensorkiln.base.target_syntax import FAST_TOLERANCE
from tensorkiln.cli import reports
from tensorkiln.cli.check import DEFAULT_TOLERANCE, compare, reference_outputs
from tensorkiln.cli.compile_options import with_compile_options
from tensorkiln.cli.options import (
    FAILED_CHECK,
    CaFileOption,
    CertOption,
    ClusterOption,
    DatabaseOption,
    DeviceKeyOption,
    InputsOption,
    InsecureOption,
    JsonOption,
    KeyOption,
    ModelArgument,
    ShapesOption,
    TargetOption,
    ThreadsOption,
    check_destination,
    cluster_of,
    publish,
    shapes_of,
)
from tensorkiln.cli.profile import chrome_trace, profile_session, show_profile
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import open_session, prepare, refuse_for_package
from tensorkiln.cli.timing import Runs, measure, summarise
from tensorkiln.hub import local_path
from tensorkiln.runtime.devices.driver import is_simulated
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.package_file import is_package


@with_compile_options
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
        typer.Option(
            help=f"The largest error that --check allows. Default: {DEFAULT_TOLERANCE}, "
            f"or {FAST_TOLERANCE} with -precision=fast."
        ),
    ] = None,
    cluster: ClusterOption = None,
    device_key: DeviceKeyOption = None,
    tls_ca_file: CaFileOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    insecure: InsecureOption = False,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Run a model, and show its outputs' shapes and its latency."""
    shapes = shapes_of(input_shapes)
    _check_tolerance(tolerance, check)
    path = local_path(model)
    if is_package(path):
        refuse_for_package(path, {"--check": check})
    if outputs is not None:
        check_destination(outputs, path, inputs)

    remote = cluster_of(cluster, device_key, tls_ca_file, tls_cert, tls_key, insecure)
    job = partial(prepare, path, target, threads, shapes, inputs, database, options)
    runs = measure(job, threads, remote, Runs(warmup=1, at_least=1, seconds=0.2), may_emulate=True)
    results, names = runs.outputs, runs.names
    report: Report = {
        "outputs": [
            {"name": name, "dtype": result.dtype.name, "shape": result.shape}
            for name, result in zip(names, results, strict=True)
        ],
        "latency_ms": summarise(runs.times)["median"],
        "runs": len(runs.times),
        "threads": runs.threads,
        **({"emulated": True} if runs.is_emulated else {}),
        **({"simulated": True} if is_simulated(runs.manifest.target) else {}),
        **reports.describe_quantising(runs.manifest),
    }
    if check:
        if tolerance is None:
            is_fast = runs.manifest.target.get("precision") == "fast"
            tolerance = FAST_TOLERANCE if is_fast else DEFAULT_TOLERANCE
        reference, expected = reference_outputs(path, runs.feeds)
        for entry, result, wanted in zip(report["outputs"], results, expected, strict=True):
            entry.update(asdict(compare(result, wanted, tolerance)))
        passed = not any(entry["mismatch"] for entry in report["outputs"])
        report["check"] = {"reference": reference, "tolerance": tolerance, "passed": passed}
    if outputs is not None:
        write_npz(outputs, dict(zip(names, results, strict=True)))
    publish(report, reports.show_run, as_json)
    if check and not report["check"]["passed"]:
        raise typer.Exit(FAILED_CHECK)


@with_compile_options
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
    cluster: ClusterOption = None,
    device_key: DeviceKeyOption = None,
    tls_ca_file: CaFileOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    insecure: InsecureOption = False,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Measure a model's latency."""
    shapes = shapes_of(input_shapes)
    remote = cluster_of(cluster, device_key, tls_ca_file, tls_cert, tls_key, insecure)
    job = partial(prepare, local_path(model), target, threads, shapes, inputs, database, options)
    wanted = Runs(warmup, 10, 2) if repeat is None else Runs(warmup, repeat, 0)
    runs = measure(job, threads, remote, wanted)
    report = {"latency_ms": summarise(runs.times), "runs": len(runs.times), "threads": runs.threads}
    report |= {"simulated": True} if is_simulated(runs.manifest.target) else {}
    publish(report, reports.show_bench, as_json)


@with_compile_options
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
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Measure each kernel, against what this machine can do."""
    shapes, path = shapes_of(input_shapes), local_path(model)
    if trace is not None:
        check_destination(trace, path, inputs)
    session = open_session(
        prepare(path, target, threads, shapes, inputs, database, options), threads
    )
    if is_simulated(package_of(session.model).manifest.target):
        from tensorkiln.cli import cycles

        report, show, traced = (
            cycles.profile_cycles(session),
            cycles.show_cycles,
            cycles.cycle_trace,
        )
    else:
        report = profile_session(session, *((5, 1) if repeat is None else (repeat, 0)))
        show, traced = show_profile, chrome_trace
    if trace is not None:
        with atomic_write(trace) as file:
            file.write(json.dumps(traced(report)).encode())
    publish(report, show, as_json)


def _check_tolerance(given: float | None, check: bool) -> None:
    if given is None:
        return
    if not check:
        raise TensorkilnError("--tolerance has no effect without --check.")
    if not 0 <= given < float("inf"):
        raise TensorkilnError(f"--tolerance takes a finite number, 0 or more, not {given}.")
