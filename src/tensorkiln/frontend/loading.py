"""Reads a model's protobuf, and says what a file is when it is not one."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from onnx import ModelProto

from tensorkiln.base.errors import ModelError
from tensorkiln.base.snapshot import drop_pages, snapshot
from tensorkiln.frontend.wire import parse_model

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

_LFS_SIGNATURE = b"version https://git-lfs."
_LEAST_MAPPED_BYTES = 1 << 20
"""A mapping holds a file descriptor, and a model may have thousands of small files."""


@dataclass(frozen=True)
class LoadedModel:
    proto: ModelProto
    raw_data: Sequence[memoryview | None]
    """For each of the graph's initialisers, its `raw_data` if that is kept out of `proto`."""
    path: Path | None
    files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    """The external data that has been read so far, by location."""

    def __reduce__(self) -> tuple[Any, ...]:
        raw_data = [None if view is None else bytes(view) for view in self.raw_data]
        files = {location: bytes(view) for location, view in self.files.items()}
        return _unpickled, (self.proto, raw_data, self.path, files)


def _unpickled(
    proto: ModelProto, raw_data: list[bytes | None], path: Path | None, files: dict[str, bytes]
) -> LoadedModel:
    views = [None if data is None else memoryview(data) for data in raw_data]
    return LoadedModel(proto, views, path, {name: memoryview(x) for name, x in files.items()})


def load_model(source: Source | LoadedModel) -> LoadedModel:
    if isinstance(source, LoadedModel):
        return source
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return LoadedModel(source, [None] * len(source.graph.initializer), None)
    if isinstance(source, bytes):
        return _parse(memoryview(source), "the model's data", None)
    path = Path(source)
    return _parse(file_contents(path), repr(str(path)), path)


def set_aside(model: LoadedModel, is_borrowed: bool) -> LoadedModel:
    """Returns the model in a form to keep for a later compile, with little of it resident.

    `is_borrowed` says that its protobuf is the caller's, who may go on to change it.
    """
    drop_pages(filter(None, (*model.raw_data, *model.files.values())))
    return replace(model, proto=copy.deepcopy(model.proto)) if is_borrowed else model


def file_contents(path: Path) -> memoryview:
    """Returns the file's bytes as they are now, mapped from a copy if there are many."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size >= _LEAST_MAPPED_BYTES:
                return memoryview(snapshot(file))
            return memoryview(file.read())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {str(path)!r}: {reason}") from None


def refuse_lfs_pointer(data: memoryview, subject: str) -> None:
    if data[: len(_LFS_SIGNATURE)] == _LFS_SIGNATURE:
        raise ModelError(
            f"{subject} is a Git LFS pointer: fetch the file itself with `git lfs pull`"
        )


def _parse(data: memoryview, subject: str, path: Path | None) -> LoadedModel:
    if not data:
        raise ModelError(f"{subject} is empty")
    refuse_lfs_pointer(data, subject)
    try:
        model, raw_data = parse_model(data)
    except ValueError:
        raise ModelError(f"{subject} is not an ONNX model, or is truncated or damaged") from None
    if not model.HasField("graph"):
        raise ModelError(f"{subject} is not an ONNX model, or is truncated: it has no graph")
    if not model.opset_import:
        raise ModelError(f"{subject} is truncated or incomplete: it imports no opset")
    return LoadedModel(model, raw_data, path)


def text(value: str | bytes) -> str:
    """Decodes a text field, which protobuf hands over as bytes if it is not valid UTF-8."""
    if isinstance(value, str):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ModelError(f"{value!r} is not valid UTF-8 text") from None
