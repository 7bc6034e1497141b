"""Holds an ONNX model as it was given, and parses it only when something has to be compiled."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.base.errors import ModelError
from tensorkiln.base.model_files import data_file_path
from tensorkiln.base.note_cache import package_limit_bytes
from tensorkiln.base.remembering import question_of, remembered
from tensorkiln.base.snapshot import drop_pages
from tensorkiln.caching.source_file import SourceFile, digest_of

if TYPE_CHECKING:
    from onnx import ModelProto

    from tensorkiln.frontend.loading import LoadedModel


class ModelSource:
    def __init__(self, given: Path | bytes | ModelProto) -> None:
        self._model = SourceFile(given) if isinstance(given, Path) else given
        self._parsed: LoadedModel | None = None
        self._data_files: dict[str, SourceFile] = {}
        """Those that could be read, by location."""
        self.digest: str | None = None
        """Names the model with its external data. It is None if they are not to be cached."""
        self._locations: list[str] | None = None
        if package_limit_bytes():
            self.digest = self._find_digest()

    def loaded(self) -> LoadedModel:
        model = self._parse()
        model.files.update({name: file.contents() for name, file in self._data_files.items()})
        return model

    def keep(self) -> None:
        """Takes copies, so that later changes to the caller's files and objects do not show."""
        if isinstance(self._model, SourceFile):
            if self._locations is None:
                self._find_data_files(self._model, None)
            drop_pages(file.contents() for file in (self._model, *self._data_files.values()))
        elif not isinstance(self._model, bytes):
            self._model, self._parsed = copy.deepcopy(self._model), None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parsed": None}

    def _parse(self) -> LoadedModel:
        if self._parsed is None:
            from tensorkiln.frontend.loading import load_contents, load_model

            if isinstance(self._model, SourceFile):
                self._parsed = load_contents(self._model.contents(), self._model.path)
            else:
                self._parsed = load_model(self._model)
        return self._parsed

    def _find_digest(self) -> str | None:
        if isinstance(self._model, bytes):
            return digest_of(memoryview(self._model))
        if not isinstance(self._model, SourceFile):
            return hashlib.sha256(b"".join(_digests_of_parts(self._model))).hexdigest()
        own = self._model.digest()
        if not self._find_data_files(self._model, own):
            return None
        return " ".join([own, *(file.digest() for file in self._data_files.values())])

    def _find_data_files(self, model: SourceFile, digest: str | None) -> bool:
        """Says whether all are there. One that is not is an error only if its tensor is used."""
        self._locations = remembered(question_of("data files", digest), self._read_locations)
        for location in self._locations:
            with suppress(ModelError):
                file = SourceFile(data_file_path(model.path, location))
                if self._parsed and location in self._parsed.files:
                    file = SourceFile(file.path, self._parsed.files[location])
                if digest:
                    file.digest()
                else:
                    file.contents()
                self._data_files[location] = file
        return len(self._data_files) == len(self._locations)

    def _read_locations(self) -> list[str]:
        from tensorkiln.frontend.external_data import locations_in

        # Protobuf gives bytes for a name that is not UTF-8, which the importer refuses.
        return sorted({x for x in locations_in(self._parse().proto) if isinstance(x, str)})


def _digests_of_parts(message: Any) -> Iterator[bytes]:
    """Serialises a node or a tensor at a time, as a whole model would take twice its memory."""
    for field, value in message.ListFields():
        yield f"{field.full_name}:".encode()
        if field.name == "graph":
            yield from _digests_of_parts(value)
        elif not field.message_type:
            yield hashlib.sha256(repr(value).encode()).digest()
        else:
            for part in value if isinstance(value, Sequence) else [value]:
                yield digest_of(memoryview(part.SerializeToString(deterministic=True))).encode()
