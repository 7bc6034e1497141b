"""The files beside a model that hold its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.loading import file_contents, refuse_lfs_pointer


class ExternalData:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, memoryview] = {}

    def read(self, fields: Mapping[str, str], length: int) -> memoryview:
        """The `length` bytes that a tensor's `external_data` fields point to, without a copy."""
        location = fields.get("location", "")
        if location not in self._files:
            self._files[location] = file_contents(self._resolve(location))
            refuse_lfs_pointer(self._files[location], repr(location))
        contents, offset = self._files[location], _count(fields, "offset", 0)
        if (stated := _count(fields, "length", length)) != length:
            raise ModelError(f"its external data has {stated} bytes, but its shape needs {length}")
        if offset + length > len(contents):
            raise ModelError(
                f"{location!r} is truncated: it has {len(contents)} bytes, but the data ends at "
                f"{offset + length}"
            )
        return contents[offset : offset + length]

    def _resolve(self, location: str) -> Path:
        if self._model_path is None:
            raise ModelError(
                f"its data is in the file {location!r}, which can only be found if the model is "
                "given as a path"
            )
        folder, relative = self._model_path.parent, Path(os.path.normpath(location))
        # In the Hugging Face cache, the model and its data are both links into one other folder.
        homes = (folder.resolve(), self._model_path.resolve().parent)
        try:
            path = (folder / relative).resolve()
            is_special = path.exists() and not path.is_file()
        except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
            raise ModelError(f"cannot find its external data {location!r}: {error}") from None
        if (
            relative.is_absolute()
            or ".." in relative.parts
            or not any(map(path.is_relative_to, homes))
        ):
            raise ModelError(f"its external data {location!r} is outside the model's folder")
        if is_special:
            raise ModelError(f"its external data {location!r} is not a regular file")
        return path


def _count(fields: Mapping[str, str], key: str, default: int) -> int:
    spelling = fields.get(key, str(default))
    if not spelling.isdecimal() or len(spelling) > 20:
        raise ModelError(f"the {key} of its external data cannot be {spelling!r}")
    return int(spelling)
