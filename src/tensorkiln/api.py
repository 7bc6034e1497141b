"""Defines the functions that `tensorkiln` exports."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tensorkiln.base.compile_options import CompileOptions
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DatabaseError, ModelError, PackageError
from tensorkiln.base.target import Target
from tensorkiln.hub import local_path
from tensorkiln.runtime.model import Model, check_threads, executable_of
from tensorkiln.runtime.package_file import is_package, read_package

if TYPE_CHECKING:
    import onnx
    from torch.export import ExportedProgram

    from tensorkiln.tuning.cluster_address import Cluster


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | ExportedProgram,
    target: str | Mapping[str, Any] | Target = "llvm",
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    database: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    state: Mapping[str, str] | str | None = None,
    calibration: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    float_layers: Sequence[str] | None = None,
    graph_pack: tuple[str | None, str | None] | None = None,
    device_annot: bool = False,
    annot_start_name: str | None = None,
    annot_end_name: str | None = None,
) -> Model:
    """Compiles an ONNX model.

    Where a rank or an axis depends on the inputs, the model compiles at its first run instead.
    A build that was made before, from the same contents and options, is loaded from the cache.

    Args:
        model: A path, `hf://OWNER/REPO/FILE`, the bytes of an ONNX file, an `onnx.ModelProto`, or
            torch's `ExportedProgram`.
        target: What to compile for. The default is this CPU, with all its usable cores.
        input_shapes: Shapes by input name, which fix the dimensions that the model leaves open.
            None or -1 leaves one open. An input that is named here is never folded.
        database: A folder that `tune` wrote. Its best records, and its graph plan, are applied.
        threads: How many threads a call may use, as for `load`.
        state: For `Model.stream`, the output that feeds each of some inputs in the next run.
            "auto" pairs them by their usual names.
        calibration: Sample inputs, each a dict as `run` takes. The model is quantised to int8.
        float_layers: The layers that stay float, in place of the first convolution and the
            classifier. A name is a type (`Conv`), a type and an index (`Conv:3`), or a node's own.
        graph_pack: For `vta`, the two nodes between which tensors are packed.
        device_annot: Gives the device only integer operators. Either name below implies it.
        annot_start_name, annot_end_name: The first and the last node that the device may run.

    Raises:
        TensorkilnError: The model, the target or a shape is wrong or is not supported.
    """
    parsed_target = Target(target)
    check_threads(threads)
    source = _source_of(model)
    options = CompileOptions(
        calibration, float_layers, graph_pack, device_annot, annot_start_name, annot_end_name
    )

    from tensorkiln.deferring import compile_or_defer
    from tensorkiln.recipe import recipe_for

    folder = None if database is None else _folder(database)
    recipe = recipe_for(source, parsed_target, input_shapes, folder, threads, state)
    return compile_or_defer(recipe, options)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Loads a package that `Model.save` wrote. It holds native code: load only those you trust.

    Args:
        path: A path, or `hf://OWNER/REPO/FILE`.
        threads: How many threads a call may use. The default is the `-num-cores` that the package
            was compiled with, or else every usable core.

    Raises:
        TensorkilnError: The package is damaged, or this machine cannot run it.
    """
    if not isinstance(path, str | os.PathLike):
        raise PackageError(f"A package is loaded from a path, not from {type(path).__name__}.")
    model = Model(read_package(local_path(path)), threads)
    executable_of(model)
    return model


def tune(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    database: str | os.PathLike[str],
    target: str | Mapping[str, Any] | Target = "llvm",
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    *,
    sample_shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    time_budget: float | None = None,
    trials: int | None = None,
    graph_only: bool = False,
    search: str = "guided",
    seed: int = 0,
    cluster: Cluster | None = None,
    calibration: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    float_layers: Sequence[str] | None = None,
    graph_pack: tuple[str | None, str | None] | None = None,
    device_annot: bool = False,
    annot_start_name: str | None = None,
    annot_end_name: str | None = None,
) -> dict[str, Any]:
    """Tunes a model's kernels and then its whole graph, and adds what it finds to a database.

    Args:
        model, target, input_shapes: As `compile` will be given them.
        database: A folder. Tuning goes on from the records that it has.
        sample_shapes: The shapes to tune at, for dimensions that stay open.
        inputs: Arrays to tune on instead, where sizes depend on the data.
        time_budget: Seconds for the whole call. The default is 300, unless `trials` is given.
        trials: The most schedules that the kernel search measures.
        graph_only: Leaves out the kernel search.
        search: `guided` or `random`.
        seed: For the search.
        cluster: Where to measure, in place of this machine.

    The others are `compile`'s too.

    Returns:
        What `tensorkiln tune --json` prints, with the latency in `before_ms` and `after_ms`.
    """
    from tensorkiln.tuning.api import tune_model
    from tensorkiln.tuning.tuner import Settings

    settings = Settings(time_budget, trials, graph_only, search, seed)
    return tune_model(
        _source_of(model),
        _folder(database),
        Target(target),
        settings,
        input_shapes=input_shapes,
        sample_shapes=sample_shapes,
        inputs=inputs,
        cluster=cluster,
        options=CompileOptions(
            calibration, float_layers, graph_pack, device_annot, annot_start_name, annot_end_name
        ),
    )


def validate(
    database: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    target: str | Mapping[str, Any] | Target | None = None,
    *,
    baseline_target: str | Mapping[str, Any] | Target = "llvm -num-cores=1",
    top_k: int | None = None,
    rtol: float = 1e-3,
    atol: float = 2e-3,
    input_generator: Callable[[Any, list[Array]], Sequence[Array]] | None = None,
    metric: Callable[[list[Array], list[Array]], bool] | None = None,
    number: int = 3,
    repeat: int = 1,
    min_repeat_ms: float = 0,
    cpu_flush: bool = False,
    timeout: float = 60,
    failures: str | os.PathLike[str] | None = None,
    prune: str | os.PathLike[str] | None = None,
    cluster: Cluster | None = None,
) -> dict[str, Any]:
    """Runs every record, and every kernel of every plan, against its workload unscheduled.

    Args:
        database: A folder, or from any other store, the objects that its files' lines would hold.
        target: Only this target's records are run. The default is every record.
        input_generator: From a workload's JSON and its seeded operands, the operands to use.
        metric: From a record's results and the baseline's, whether they agree.
        failures: A folder in which to save the inputs, outputs, programs and trace of each failure.
        prune: A new folder for a copy of the database without the failures.

    The others are the flags of `tensorkiln validate`.

    Returns:
        What `tensorkiln validate --json` prints. `passed` is false if anything failed.
    """
    from tensorkiln.database.store import Database
    from tensorkiln.tuning.api import validate_records
    from tensorkiln.tuning.checking import Tolerance
    from tensorkiln.tuning.trial import Timing
    from tensorkiln.tuning.validation import Checks

    is_store = isinstance(database, Iterable) and not isinstance(database, str | bytes | Mapping)
    records = Database.of(cast(Any, database)) if is_store else Database.open(_folder(database))
    checks = Checks(
        baseline_target=Target(baseline_target),
        target=None if target is None else Target(target),
        top_k=top_k,
        tolerance=Tolerance(rtol, atol),
        timing=Timing(repeat, 0, number, min_repeat_ms / 1e3, cpu_flush),
        timeout=timeout,
        input_generator=input_generator,
        metric=metric,
        failures=None if failures is None else _folder(failures),
    )
    return validate_records(records, checks, cluster, None if prune is None else _folder(prune))


def _folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DatabaseError(f"A folder is given as a path, not as {type(path).__name__}.")
    return Path(path)


def _source_of(model: object) -> Path | bytes | onnx.ModelProto:
    # `onnx` is slow to import, and whoever has one of its messages has imported it.
    if "onnx" in sys.modules and not isinstance(model, str | bytes | os.PathLike):
        import onnx

        if isinstance(model, onnx.ModelProto):
            return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        from tensorkiln.pytorch.exporting import program_as_onnx

        return program_as_onnx(model)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            "A model is a path, bytes, an onnx.ModelProto or torch's ExportedProgram, "
            f"not {type(model).__name__}."
        )
    path = local_path(model)
    if is_package(path):
        raise ModelError(f"{path} is a compiled package. Open it with tensorkiln.load.")
    return path
