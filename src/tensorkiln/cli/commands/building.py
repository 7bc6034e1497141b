"""Defines the commands `compile` and `inspect`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.target_syntax import format_target
from tensorkiln.cli import reports
from tensorkiln.cli.compile_options import with_compile_options
from tensorkiln.cli.offloads import describe_offloads, show_offloads
from tensorkiln.cli.options import (
    DatabaseOption,
    DumpOption,
    JsonOption,
    ModelArgument,
    OnnxArgument,
    ShapesOption,
    TargetOption,
    ThreadsOption,
    check_destination,
    code_forms,
    publish,
    shapes_of,
)
from tensorkiln.cli.sources import compile_file, make_target, refuse_for_package
from tensorkiln.hub import local_path
from tensorkiln.runtime.package_file import is_package, read_package, write_package

StateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--state",
        metavar="INPUT=OUTPUT",
        help="For streams, an input and the output that feeds it next; may be repeated. "
        "Or auto, to pair them by their usual names.",
    ),
]


def _pairs(flags: list[str] | None) -> dict[str, str] | str | None:
    if not flags or flags == ["auto"]:
        return "auto" if flags else None
    if wrong := [flag for flag in flags if "=" not in flag]:
        raise TensorkilnError(f"--state takes INPUT=OUTPUT, or auto alone, not {wrong[0]!r}.")
    return {input: output for input, _, output in (flag.partition("=") for flag in flags)}


@with_compile_options
def compile(
    model: OnnxArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: the model's name with .tkm, in this folder."),
    ] = None,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    dump_code: DumpOption = None,
    state: StateOption = None,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Compile a model into a package."""
    parsed_target = make_target(target, threads)
    shapes, forms = shapes_of(input_shapes), code_forms(dump_code)
    path = local_path(model)
    if is_package(path):
        raise TensorkilnError(f"{path} is a package, and compile takes an ONNX model.")
    output = output or Path(f"{path.stem}.tkm")
    dump_paths = {form: Path(f"{output}.{form}") for form in forms}
    for destination in (output, *dump_paths.values()):
        check_destination(destination, path)

    start = time.perf_counter()
    package, dumps = compile_file(
        path, parsed_target, shapes, forms, database, options, _pairs(state)
    )
    write_package(package, output)
    for form, destination in dump_paths.items():
        with atomic_write(destination) as file:
            file.write(dumps[form].encode(errors="backslashreplace"))
    report = {
        "package": str(output),
        "target": format_target(package.manifest.target),
        "kernels": len({call.kernel for call in package.manifest.calls}),
        **({"tuning": reports.describe_tuning(package)} if database else {}),
        **reports.describe_quantising(package.manifest),
        "weight_bytes": package.weights.nbytes,
        "seconds": time.perf_counter() - start,
        "dumps": {form: str(destination) for form, destination in dump_paths.items()},
    }
    publish(report, reports.show_compile, as_json)


@with_compile_options
def inspect(
    model: ModelArgument,
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    database: DatabaseOption = None,
    dump_code: DumpOption = None,
    state: StateOption = None,
    offloads: Annotated[
        bool, typer.Option("--offloads", help="Instead, show where each node runs, and why.")
    ] = False,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Show a model's inputs, outputs, kernels and memory."""
    shapes, forms = shapes_of(input_shapes), code_forms(dump_code)
    path = local_path(model)
    if is_package(path):
        flags = {"--target": target, "--input-shapes": input_shapes, "--dump-code": dump_code}
        more = {"--database": database, "--offloads": offloads, "--state": state or None}
        refuse_for_package(path, flags | more, options)
        report = reports.describe_package(read_package(path))
    elif offloads:
        if forms:
            raise TensorkilnError("--offloads and --dump-code are two reports. Ask for one.")
        report = describe_offloads(path, make_target(target), shapes, database, options)
    else:
        package, dumps = compile_file(
            path, make_target(target), shapes, forms, database, options, _pairs(state)
        )
        report = reports.describe_package(package)
        if forms:
            report["code"] = {form: dumps[form] for form in forms}
    publish(report, show_offloads if offloads else reports.show_inspect, as_json)
