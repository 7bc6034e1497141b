"""Defines the commands `tune` and `validate`."""

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.npz import read_npz
from tensorkiln.base.target import Target
from tensorkiln.cli import tuning_reports
from tensorkiln.cli.compile_options import with_compile_options
from tensorkiln.cli.options import (
    FAILED_CHECK,
    CaFileOption,
    CertOption,
    ClusterOption,
    DeviceKeyOption,
    InsecureOption,
    JsonOption,
    KeyOption,
    OnnxArgument,
    ShapesOption,
    TargetOption,
    ThreadsOption,
    cluster_of,
    publish,
    shapes_of,
)
from tensorkiln.cli.sources import make_target
from tensorkiln.cli.terminal import complain
from tensorkiln.hub import local_path
from tensorkiln.runtime.package_file import is_package

_INTERRUPTED = 130


@with_compile_options
def tune(
    model: OnnxArgument,
    database: Annotated[Path, typer.Option(help="The folder of records to go on from and add to.")],
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    sample_shapes: Annotated[
        str | None, typer.Option(help="The sizes to tune at, for dimensions that stay open.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option("--inputs", "-i", help="An .npz file of inputs to tune on.")
    ] = None,
    time_budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For the whole command. Default: 300, or --trials."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="The most schedules that the kernel search measures.")
    ] = None,
    graph_only: Annotated[
        bool, typer.Option("--graph-only", help="Only choose layouts, algorithms and libraries.")
    ] = False,
    search: Annotated[str, typer.Option(help="guided or random.")] = "guided",
    seed: Annotated[int, typer.Option(help="For the search.")] = 0,
    cluster: ClusterOption = None,
    device_key: DeviceKeyOption = None,
    tls_ca_file: CaFileOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    insecure: InsecureOption = False,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Tune a model's kernels and layouts into a database."""
    from tensorkiln.tuning.api import tune_model
    from tensorkiln.tuning.tuner import Settings

    remote = cluster_of(cluster, device_key, tls_ca_file, tls_cert, tls_key, insecure)
    settings = Settings(time_budget, trials, graph_only, search, seed)
    parsed_target, path = make_target(target, threads), local_path(model)
    if is_package(path):
        raise TensorkilnError(f"{path} is a package, and tune takes an ONNX model.")
    try:
        with tuning_reports.live_tasks() as observer:
            report = tune_model(
                path,
                database,
                parsed_target,
                settings,
                input_shapes=shapes_of(input_shapes) or None,
                sample_shapes=shapes_of(sample_shapes),
                inputs=None if inputs is None else read_npz(inputs),
                cluster=remote,
                options=options,
                observer=observer,
            )
    except KeyboardInterrupt:
        complain(f"Stopped. All that was measured is in {database}, and the same command goes on.")
        raise typer.Exit(_INTERRUPTED) from None
    publish(report, tuning_reports.show_tune, as_json)


def validate(
    database: Annotated[Path, typer.Option(help="The folder of records.")],
    target: Annotated[
        str | None, typer.Option(help="Run only this target's records. Default: every record.")
    ] = None,
    baseline_target: Annotated[
        str, typer.Option(help="What the unscheduled workloads run on, on this machine.")
    ] = "llvm -num-cores=1",
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Run only the best so many of each workload.")
    ] = None,
    rtol: Annotated[float, typer.Option(help="The relative tolerance for floats.")] = 1e-3,
    atol: Annotated[float, typer.Option(help="The absolute tolerance for floats.")] = 2e-3,
    number: Annotated[int, typer.Option(min=1, help="Timed runs in each repeat.")] = 3,
    repeat: Annotated[int, typer.Option(min=1, help="Repeats.")] = 1,
    min_repeat_ms: Annotated[float, typer.Option(help="Add runs until a repeat is so long.")] = 0,
    cpu_flush: Annotated[
        bool, typer.Option("--cpu-flush", help="Empty the caches before each timed run.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="The seconds after which a run has hung.")] = 60,
    failures: Annotated[
        Path, typer.Option(help="Where to save each failure's inputs, outputs, programs and trace.")
    ] = Path("validation-failures"),
    prune: Annotated[
        Path | None, typer.Option(help="A new folder for a copy without the failures.")
    ] = None,
    cluster: ClusterOption = None,
    device_key: DeviceKeyOption = None,
    tls_ca_file: CaFileOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    insecure: InsecureOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check every record of a database against its workload, unscheduled."""
    from tensorkiln.database.store import Database
    from tensorkiln.tuning.api import validate_records
    from tensorkiln.tuning.checking import Tolerance
    from tensorkiln.tuning.trial import Timing
    from tensorkiln.tuning.validation import Checks

    remote = cluster_of(cluster, device_key, tls_ca_file, tls_cert, tls_key, insecure)
    checks = Checks(
        baseline_target=Target(baseline_target),
        target=None if target is None else Target(target),
        top_k=top_k,
        tolerance=Tolerance(rtol, atol),
        timing=Timing(repeat, 0, number, min_repeat_ms / 1e3, cpu_flush),
        timeout=timeout,
        failures=failures,
    )
    observer = (lambda line: None) if as_json else tuning_reports.show_verdict
    report = validate_records(Database.open(database), checks, remote, prune, observer)
    publish(report, tuning_reports.show_validate, as_json)
    if not report["passed"]:
        raise typer.Exit(FAILED_CHECK)
