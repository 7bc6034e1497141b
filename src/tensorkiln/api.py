"""The functions that `tensorkiln` exports."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.base.errors import ModelError, PackageError
from tensorkiln.base.target import Target
from tensorkiln.hub import local_path
from tensorkiln.runtime.library import host_mismatch
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.package_file import is_package, read_package

if TYPE_CHECKING:
    import onnx


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    target: str | Mapping[str, Any] | Target = "llvm",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    database: str | os.PathLike[str] | None = None,
) -> Model:
    """Compiles an ONNX model.

    Where a rank or an axis depends on the inputs, the model compiles at its first run instead.

    Args:
        model: A path, `hf://OWNER/REPO/FILE`, the bytes of an ONNX file, or an `onnx.ModelProto`.
        target: What to compile for. The default is this CPU, with all its usable cores.
        input_shapes: Shapes by input name, which fix the dimensions that the model leaves open.
        database: A folder that `tune` wrote. Its best records, and its graph plan, are applied.

    Raises:
        TensorkilnError: The model, the target or a shape is wrong or is not supported.
    """
    parsed_target = Target(target)
    source = _source_of(model)

    from tensorkiln.database.store import Database
    from tensorkiln.specialising import compile_or_defer

    records = None if database is None else Database.open(database)
    return compile_or_defer(source, parsed_target, input_shapes, records)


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
    package = read_package(local_path(path))
    if mismatch := host_mismatch(package.manifest):
        raise PackageError(mismatch)
    return Model(package, threads)


def _source_of(model: object) -> Path | bytes | onnx.ModelProto:
    import onnx

    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"A model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}."
        )
    path = local_path(model)
    if is_package(path):
        raise ModelError(f"{path} is a compiled package. Open it with tensorkiln.load.")
    return path
