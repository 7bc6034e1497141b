"""Reads the files beside a model that hold its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.base.model_files import data_file_path, file_contents
from tensorkiln.frontend.loading import refuse_lfs_pointer
from tensorkiln.frontend.onnx_core import TensorProto


class ExternalData:
    def __init__(self, model_path: Path | None, files: dict[str, memoryview] | None = None) -> None:
        """Starts with `files`, those that were read before by location, which gains the others."""
        self._model_path = model_path
        self._files = {} if files is None else files

    def read(self, fields: Mapping[str, str], length: int) -> memoryview:
        """Returns, uncopied, the `length` bytes that a tensor's `external_data` points to."""
        location = fields.get("location", "")
        contents, offset = self.file(location), _count(fields, "offset", 0)
        if (stated := _count(fields, "length", length)) != length:
            raise ModelError(f"its external data has {stated} bytes, but its shape needs {length}")
        if offset + length > len(contents):
            raise ModelError(
                f"{location!r} is truncated: it has {len(contents)} bytes, but the data ends at "
                f"{offset + length}"
            )
        return contents[offset : offset + length]

    def file(self, location: str) -> memoryview:
        if location not in self._files:
            self._files[location] = file_contents(self.path_of(location))
        refuse_lfs_pointer(self._files[location], repr(location))
        return self._files[location]

    def path_of(self, location: str) -> Path:
        if self._model_path is None:
            raise ModelError(
                f"its data is in the file {location!r}, which can only be found if the model is "
                "given as a path"
            )
        return data_file_path(self._model_path, location)


def locations_in(message: Any) -> Iterator[str]:
    """Yields the location of each external tensor in a message.

    Tensors also sit in attributes, subgraphs and functions, so this walks every message.
    """
    if not isinstance(message, TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if isinstance(value, Sequence) else [value]:
                    yield from locations_in(part)
    elif message.data_location == TensorProto.EXTERNAL:
        yield from (entry.value for entry in message.external_data if entry.key == "location")


def _count(fields: Mapping[str, str], key: str, default: int) -> int:
    spelling = fields.get(key, str(default))
    if not spelling.isdecimal() or len(spelling) > 20:
        raise ModelError(f"the {key} of its external data cannot be {spelling!r}")
    return int(spelling)
