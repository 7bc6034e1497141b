"""The commands and their flags."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import tensorkiln
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.target_syntax import MAX_CORES, format_target
from tensorkiln.cli import reports
from tensorkiln.cli.check import DEFAULT_TOLERANCE, compare, reference_outputs
from tensorkiln.cli.npz import write_npz
from tensorkiln.cli.profile import chrome_trace, profile_session, show_profile
from tensorkiln.cli.reports import Report
from tensorkiln.cli.shapes import Shapes, parse_shapes
from tensorkiln.cli.sources import compile_file, make_target, open_session, refuse_for_package
from tensorkiln.cli.terminal import progress_bar, say, say_json
from tensorkiln.cli.timing import summarise, time_runs
from tensorkiln.hub import local_path
from tensorkiln.runtime.model import executable_of
from tensorkiln.runtime.package_file import is_package, read_package, write_package

_CODE_FORMS = ("graph", "loops", "ll", "asm")
_FAILED_CHECK = 1

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX model or a .tkm package: a path or hf://OWNER/REPO/FILE."
    ),
]
TargetOption = Annotated[
    str | None,
    typer.Option(help='What to compile for, as in "llvm -mcpu=haswell". Default: this CPU.'),
]
ShapesOption = Annotated[
    str | None, typer.Option(help='Sizes for open dimensions, as in "image:[1,3,224,224] k:[1]".')
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_CORES, help="Threads per call. Default: every usable core."),
]
InputsOption = Annotated[
    Path | None,
    typer.Option("--inputs", "-i", help="An .npz file of inputs by name. Default: seeded ones."),
]
DumpOption = Annotated[
    str | None, typer.Option(help=f"Forms of the code to show, from {','.join(_CODE_FORMS)}.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Report as JSON.")]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"tensorkiln {tensorkiln.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile ONNX models to fast native code, and run them."""


@app.command()
def compile(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX model: a path or hf://OWNER/REPO/FILE.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: the model's name with .tkm, in this folder."),
    ] = None,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    dump_code: DumpOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a model into a package."""
    parsed_target = make_target(target, threads)
    shapes, forms = _shapes(input_shapes), _code_forms(dump_code)
    path = local_path(model)
    if is_package(path):
        raise TensorkilnError(f"{path} is a package, and compile takes an ONNX model.")
    output = output or Path(f"{path.stem}.tkm")
    dump_paths = {form: Path(f"{output}.{form}") for form in forms}
    for destination in (output, *dump_paths.values()):
        _check_destination(destination, path)

    start = time.perf_counter()
    package, dumps = compile_file(path, parsed_target, shapes, forms)
    write_package(package, output)
    for form, destination in dump_paths.items():
        with atomic_write(destination) as file:
            file.write(dumps[form].encode(errors="backslashreplace"))
    report = {
        "package": str(output),
        "target": format_target(package.manifest.target),
        "kernels": len({call.kernel for call in package.manifest.calls}),
        "weight_bytes": package.weights.nbytes,
        "seconds": time.perf_counter() - start,
        "dumps": {form: str(destination) for form, destination in dump_paths.items()},
    }
    _publish(report, reports.show_compile, as_json)


@app.command()
def run(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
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
    shapes, tolerance = _shapes(input_shapes), _tolerance(tolerance, check)
    path = local_path(model)
    if is_package(path):
        refuse_for_package(path, {"--check": check})
    if outputs is not None:
        _check_destination(outputs, path, inputs)

    session = open_session(path, target, threads, shapes, inputs)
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
    }
    if check:
        reference, expected = reference_outputs(path, session.feeds)
        for entry, result, wanted in zip(report["outputs"], results, expected, strict=True):
            entry.update(asdict(compare(result, wanted, tolerance)))
        passed = not any(entry["mismatch"] for entry in report["outputs"])
        report["check"] = {"reference": reference, "tolerance": tolerance, "passed": passed}
    if outputs is not None:
        write_npz(outputs, dict(zip(names, results, strict=True)))
    _publish(report, reports.show_run, as_json)
    if check and not report["check"]["passed"]:
        raise typer.Exit(_FAILED_CHECK)


@app.command()
def bench(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    inputs: InputsOption = None,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 3,
    repeat: Annotated[
        int | None,
        typer.Option(min=1, help="Timed runs. Default: as many as fill 2 s, and at least 10."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's latency."""
    shapes = _shapes(input_shapes)
    session = open_session(local_path(model), target, threads, shapes, inputs)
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
    _publish(report, reports.show_bench, as_json)


@app.command()
def profile(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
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
    shapes, path = _shapes(input_shapes), local_path(model)
    if trace is not None:
        _check_destination(trace, path, inputs)
    session = open_session(path, target, threads, shapes, inputs)
    report = profile_session(session, *((5, 1) if repeat is None else (repeat, 0)))
    if trace is not None:
        with atomic_write(trace) as file:
            file.write(json.dumps(chrome_trace(report)).encode())
    _publish(report, show_profile, as_json)


@app.command()
def inspect(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    dump_code: DumpOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's inputs, outputs, kernels and memory."""
    shapes, forms = _shapes(input_shapes), _code_forms(dump_code)
    path = local_path(model)
    if is_package(path):
        flags = {"--target": target, "--input-shapes": input_shapes, "--dump-code": dump_code}
        refuse_for_package(path, flags)
        report = reports.describe_package(read_package(path))
    else:
        package, dumps = compile_file(path, make_target(target), shapes, forms)
        report = reports.describe_package(package)
        if forms:
            report["code"] = {form: dumps[form] for form in forms}
    _publish(report, reports.show_inspect, as_json)


def _publish(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    if as_json:
        say_json(report)
    else:
        show(report)


def _shapes(text: str | None) -> Shapes:
    return {} if text is None else parse_shapes(text)


def _code_forms(text: str | None) -> list[str]:
    forms = [] if text is None else [form.strip() for form in text.split(",")]
    for form in forms:
        if form not in _CODE_FORMS:
            raise TensorkilnError(f"--dump-code takes {', '.join(_CODE_FORMS)}, not {form!r}.")
    return list(dict.fromkeys(forms))


def _tolerance(given: float | None, check: bool) -> float:
    if given is None:
        return DEFAULT_TOLERANCE
    if not check:
        raise TensorkilnError("--tolerance has no effect without --check.")
    if not 0 <= given < float("inf"):
        raise TensorkilnError(f"--tolerance takes a finite number, 0 or more, not {given}.")
    return given


def _check_destination(destination: Path, *sources: Path | None) -> None:
    """Fails before the long work that would be lost, and before an input would be."""
    if destination.is_dir():
        problem = "it is a folder"
    elif not destination.parent.is_dir():
        problem = f"there is no folder {destination.parent}"
    elif os.path.realpath(destination) in [os.path.realpath(path) for path in sources if path]:
        problem = "this command reads it"
    else:
        return
    raise TensorkilnError(f"Cannot write {destination}: {problem}.")
