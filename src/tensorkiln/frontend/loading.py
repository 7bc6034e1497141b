"""Reads a model's protobuf, and says what a file is when it is not one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tensorkiln.base.errors import ModelError

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

LFS_SIGNATURE = b"version https://git-lfs."
LFS_ADVICE = "is a Git LFS pointer and not the file itself: fetch that with `git lfs pull`"
_PROTOBUF_BYTES = (1 << 31) - 1


def load_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return source, None
    if isinstance(source, bytes):
        return _parse(source, "the model's data"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    path = Path(source)
    return _parse(_read(path), repr(str(path))), path


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _PROTOBUF_BYTES:
            raise ModelError(
                f"{str(path)!r} is not an ONNX model: those hold at most 2 GB, and keep larger "
                "weights in external data"
            )
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {reason_for(error)}") from None


def reason_for(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _parse(data: bytes, subject: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{subject} is empty")
    if data.startswith(LFS_SIGNATURE):
        raise ModelError(f"{subject} {LFS_ADVICE}")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"{subject} is not an ONNX model, or is truncated or damaged") from None
    if not model.HasField("graph"):
        raise ModelError(f"{subject} is not an ONNX model, or is truncated: it has no graph")
    if not model.opset_import:
        raise ModelError(f"{subject} is truncated or incomplete: it imports no opset")
    return model


def text(field: str | bytes) -> str:
    """A text field, which protobuf hands over as bytes if it is not valid UTF-8."""
    if isinstance(field, str):
        return field
    try:
        return field.decode()
    except UnicodeDecodeError:
        raise ModelError(f"{field!r} is not valid UTF-8 text") from None
