"""Reads the files beside a model that hold its weights."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import TensorProto

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.loading import LoadedModel, file_contents, refuse_lfs_pointer, text

_MOST_LINKS = 40
"""Linux follows no more."""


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
            contents = file_contents(self.path_of(location))
            refuse_lfs_pointer(contents, repr(location))
            self._files[location] = contents
        return self._files[location]

    def path_of(self, location: str) -> Path:
        """Returns the real file, which must belong to the model."""
        if self._model_path is None:
            raise ModelError(
                f"its data is in the file {location!r}, which can only be found if the model is "
                "given as a path"
            )
        folder, relative = self._model_path.parent, Path(os.path.normpath(location))
        try:
            path = (folder / relative).resolve()
            is_own = _belongs_to(self._model_path, folder / relative)
            is_special = path.exists() and not path.is_file()
        except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
            raise ModelError(f"cannot find its external data {location!r}: {error}") from None
        if relative.is_absolute() or ".." in relative.parts or not is_own:
            raise ModelError(f"its external data {location!r} is outside the model's folder")
        if is_special:
            raise ModelError(f"its external data {location!r} is not a regular file")
        return path


def _belongs_to(model: Path, data: Path) -> bool:
    """Says whether the data lies under the model's folder, or one that the model links into.

    The Hugging Face cache has up to two links for each file. `REPOSITORY/snapshots/COMMIT/FILE`
    leads to `REPOSITORY/blobs/NAME`, and that may lead to `blobs/XX/HASH` beside the repository.
    All repositories share that last folder, so a file there must be reached through our own.
    """
    homes = [step.parent for step in _steps(model)]
    repositories = {x.parent for home in homes for x in (home, *home.parents) if _is_cached(x)}
    stores = {repository.parent / "blobs" for repository in repositories}
    homes = [home for home in homes if home.parent not in stores]
    blobs = [repository / "blobs" for repository in repositories]
    *links, file = _steps(data)
    if links and links[-1].parent in blobs and file.parent.parent in stores:
        return True
    return any(map(file.is_relative_to, homes + blobs))


def _is_cached(folder: Path) -> bool:
    """Says whether it is a part of a repository in the hub's cache."""
    is_repository = re.fullmatch("(model|dataset|space|kernel)s--.+", folder.parent.name)
    return folder.name in ("snapshots", "blobs") and bool(is_repository)


def _steps(path: Path) -> list[Path]:
    """Returns each link that the path goes through and then its end, all in their real folders."""
    steps, end = list[Path](), path.resolve()
    while path.is_symlink() and len(steps) < _MOST_LINKS:
        steps.append(path.parent.resolve() / path.name)
        path = steps[-1].parent / path.readlink()
    return [*steps, end]


def keep_external_data(model: LoadedModel) -> None:
    """Reads every file now, so that a model which is imported later is the one that was given."""
    files = ExternalData(model.path, model.files)
    for location in set(locations_in(model.proto)):
        with suppress(ModelError):  # It is an error only if the tensor is used.
            files.file(text(location))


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
