"""Reads a model's protobuf, and says what a file is when it is not one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from tensorkiln.base.errors import ModelError
from tensorkiln.base.model_files import file_contents
from tensorkiln.frontend.onnx_core import ModelProto
from tensorkiln.frontend.wire import parse_model

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

_LFS_SIGNATURE = b"version https://git-lfs."


@dataclass(frozen=True)
class LoadedModel:
    proto: ModelProto
    raw_data: Sequence[memoryview | None]
    """For each of the graph's initialisers, its `raw_data` if that is kept out of `proto`."""
    path: Path | None
    files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    """The external data that has been read so far, by location."""


def load_model(source: Source | LoadedModel) -> LoadedModel:
    if isinstance(source, LoadedModel):
        return source
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return LoadedModel(source, [None] * len(source.graph.initializer), None)
    if isinstance(source, bytes):
        return _parse(memoryview(source), "the model's data", None)
    return load_contents(file_contents(Path(source)), Path(source))


def load_contents(contents: memoryview, path: Path) -> LoadedModel:
    return _parse(contents, repr(str(path)), path)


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
