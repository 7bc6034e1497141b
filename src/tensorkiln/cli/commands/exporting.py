"""Defines the command `export`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.target_syntax import format_target
from tensorkiln.cli.compile_options import with_compile_options
from tensorkiln.cli.options import (
    DatabaseOption,
    JsonOption,
    ModelArgument,
    ShapesOption,
    TargetOption,
    ThreadsOption,
    publish,
    shapes_of,
)
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import compile_file, make_target, refuse_for_package
from tensorkiln.cli.terminal import say
from tensorkiln.export.c_library import check_export, export_package
from tensorkiln.export.names import name_from
from tensorkiln.export.toolchain import find_compiler
from tensorkiln.hub import local_path
from tensorkiln.runtime.package_file import is_package, read_package


@with_compile_options
def export(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    target: TargetOption = None,
    input_shapes: ShapesOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    name: Annotated[
        str | None,
        typer.Option(help="Names the files and the C functions. Default: the model's name."),
    ] = None,
    as_json: JsonOption = False,
    options: CompileOptions = NO_OPTIONS,
) -> None:
    """Write a shared library, a C header and an example, which need no Python."""
    shapes, path = shapes_of(input_shapes), local_path(model)
    name = name_from(path.stem) if name is None else name
    if is_package(path):
        flags = {"--target": target, "--input-shapes": input_shapes, "--database": database}
        refuse_for_package(path, flags)
        package = read_package(path)
        if threads is not None:
            package = replace(package, manifest=replace(package.manifest, threads=threads))
    else:
        parsed_target = make_target(target, threads)
        check_export(parsed_target.to_json(), parsed_target.cpu.architecture, output, name)
        package, _ = compile_file(path, parsed_target, shapes, (), database, options)

    exported, manifest = export_package(package, output, name), package.manifest
    report = {
        "name": name,
        "library": str(exported.library),
        "header": str(exported.header),
        "example_source": str(exported.example_source),
        "example": str(exported.example),
        "dependencies": [str(file) for file in exported.dependencies],
        "target": format_target(manifest.target),
        "architecture": manifest.architecture,
        "cpu_features": manifest.cpu_features,
        "linker": find_compiler(manifest.architecture).name,
    }
    publish(report, _show, as_json)


def _show(report: Report) -> None:
    say(f"Library: {report['library']} (linked with {report['linker']})")
    if report["dependencies"]:
        say(f"Keep beside it: {', '.join(report['dependencies'])}")
    say(f"Header: {report['header']}")
    say(f"Example: {report['example']}, from {report['example_source']}")
    say(f"CPU: {' '.join([report['architecture'], *report['cpu_features']])}")
