"""Turns a command's model argument, ONNX or compiled, into a package."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import PackageError, TargetError, TensorkilnError, UnsupportedError
from tensorkiln.base.input_facts import InputFacts, NeedsSpecialisingError
from tensorkiln.base.npz import read_npz
from tensorkiln.base.target import Target
from tensorkiln.base.text import quote_all
from tensorkiln.cli.shapes import Shapes
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.deferring import deferred
from tensorkiln.export.emulated import emulate_if_foreign, needs_emulation
from tensorkiln.recipe import recipe_for
from tensorkiln.runtime.feeds import checked_feeds, seeded_feeds
from tensorkiln.runtime.library import host_mismatch
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.model import Model, package_of, variant_for
from tensorkiln.runtime.package_file import is_package, read_package
from tensorkiln.runtime.results import output_specs

_BYTES_FOR_WORKERS = 1 << 20


@dataclass(frozen=True)
class Prepared:
    package: Package
    feeds: Callable[[], dict[str, Array]]
    """Asked for last, as there is no use in mending the inputs of a package that cannot run."""


@dataclass(frozen=True)
class Session:
    """Holds a model that is ready to run, and what to run it on."""

    model: Model
    feeds: dict[str, Array]
    is_emulated: bool = False


def make_target(description: str | None, threads: int | None = None) -> Target:
    """Parses a target, with `--threads` as its `-num-cores` so that schedules know of it too."""
    target = Target() if description is None else Target(description)
    if threads is None:
        return target
    if target.num_cores not in (None, threads):
        raise TargetError(f"--threads {threads} disagrees with -num-cores={target.num_cores}.")
    return Target({**target.to_json(), "num-cores": threads})


def compile_file(
    path: Path,
    target: Target,
    shapes: Shapes,
    dump: Collection[str] = (),
    database: Path | None = None,
    options: CompileOptions = NO_OPTIONS,
    state: Mapping[str, str] | str | None = None,
) -> tuple[Package, dict[str, str]]:
    from tensorkiln.assemble.workers import expect_kernels

    if path.is_file() and path.stat().st_size >= _BYTES_FOR_WORKERS:
        expect_kernels(target)  # They start while this core imports the compiler.
    with progress_bar() as progress:
        from tensorkiln.database.store import Database
        from tensorkiln.from_onnx import compile_model

        records = Database.open(database) if database else None
        compiled = compile_model(
            path,
            target,
            shapes or None,
            options=options,
            database=records,
            progress=progress,
            dump=dump,
            state=state,
        )
    return compiled.package, compiled.dumps


def refuse_for_package(
    path: Path, flags: Mapping[str, object], options: CompileOptions = NO_OPTIONS
) -> None:
    asked = {f"--{name.replace('_', '-')}": value for name, value in vars(options).items()}
    for flag, value in {**flags, **asked}.items():
        if value is not None and value is not False:
            raise TensorkilnError(
                f"{flag} needs the ONNX model, and {path} is a package that is already compiled."
            )


def _not_tensors(names: Sequence[str]) -> TensorkilnError:
    return UnsupportedError(
        f"An .npz file cannot hold the sequence or optional {quote_all(names)}. "
        "Run this model from Python."
    )


def _package_for(
    path: Path,
    target: Target,
    shapes: Shapes,
    arrays: dict[str, Array] | None,
    database: Path | None,
    options: CompileOptions,
) -> Package:
    """Compiles a model, specialised on `arrays` if its ranks or axes depend on its inputs."""
    recipe = recipe_for(path, target, shapes, database)
    try:
        with progress_bar() as progress:
            return recipe.package_for(InputFacts(), options, progress)
    except NeedsSpecialisingError as error:
        model = deferred(recipe, error, options)
        if others := [spec.name for spec in model.inputs if spec.kind != "tensor"]:
            raise _not_tensors(others) from None
        if arrays is None:
            raise UnsupportedError(f"{error}. Or give --inputs, to compile for those.") from None
    return package_of(variant_for(model, arrays))


def prepare(
    path: Path,
    target: str | None,
    threads: int | None,
    shapes: Shapes,
    inputs: Path | None,
    database: Path | None,
    options: CompileOptions = NO_OPTIONS,
) -> Prepared:
    """Reads or compiles a package, and returns it with what to run it on."""
    arrays = None if inputs is None else read_npz(inputs)
    if is_package(path):
        refuse_for_package(path, {"--target": target, "--database": database}, options)
        package = read_package(path)
    else:
        given_shapes: Shapes = {name: array.shape for name, array in (arrays or {}).items()}
        package = _package_for(
            path, make_target(target, threads), given_shapes | shapes, arrays, database, options
        )
    if others := [spec.name for spec in output_specs(package.manifest) if spec.kind != "tensor"]:
        raise _not_tensors(others)
    specs = package.manifest.inputs
    if arrays is None:
        return Prepared(package, partial(seeded_feeds, specs, shapes))
    return Prepared(package, partial(checked_feeds, specs, arrays, shapes))


def open_session(prepared: Prepared, threads: int | None, may_emulate: bool = False) -> Session:
    package = prepared.package
    is_emulated = needs_emulation(package.manifest)
    if (mismatch := host_mismatch(package.manifest)) and not (is_emulated and may_emulate):
        aside = " `tensorkiln run` can emulate it, but that tells nothing of its speed."
        raise PackageError(mismatch + aside * is_emulated)
    feeds = prepared.feeds()
    return Session(emulate_if_foreign(Model(package, threads)), feeds, is_emulated)
