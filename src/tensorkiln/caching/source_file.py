"""Names a file by its contents, and reads it only if it may have changed or is to be parsed."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.base.model_files import LEAST_MAPPED_BYTES, file_contents
from tensorkiln.base.note_cache import NoteCache
from tensorkiln.base.snapshot import drop_pages
from tensorkiln.base.stamps import stamp_of
from tensorkiln.base.stretches import for_each_stretch, stretches_of


def digest_of(data: memoryview) -> str:
    """Hashes the hashes of the data's stretches, which several cores can work on."""

    def hashed(stretch: slice) -> bytes:
        digest = hashlib.sha256(data[stretch]).digest()
        drop_pages([data])
        return digest

    digests = for_each_stretch(hashed, stretches_of(0, len(data)))
    return hashlib.sha256(b"".join(digests)).hexdigest()


class SourceFile:
    """Stands for one version of a file: its `contents` are always those that its `digest` names."""

    def __init__(self, path: Path, contents: bytes | memoryview | None = None) -> None:
        self.path = path
        self._contents = None if contents is None else memoryview(contents)
        self._digest: str | None = None
        self._stamp: str | None = None
        """The file's, when its digest was found."""

    def digest(self) -> str:
        if self._digest is None:
            stamp = self._current_stamp() if self._contents is None else None
            self._digest = self._digest_under(stamp) if stamp else digest_of(self.contents())
            self._stamp = stamp
        return self._digest

    def contents(self) -> memoryview:
        """Returns a copy that nothing can change, which is made at the first call."""
        if self._contents is None:
            contents = file_contents(self.path)
            is_in_doubt = self._digest is not None and self._current_stamp() != self._stamp
            if is_in_doubt and digest_of(contents) != self._digest:
                raise ModelError(
                    f"cannot read {str(self.path)!r}: It changed while it was being read"
                )
            self._contents = contents
        return self._contents

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFile, (self.path, bytes(self.contents()))

    def _digest_under(self, stamp: str) -> str:
        notes, key = NoteCache(), f"stretches {stamp}"
        if known := notes.get(key):
            return known.decode()
        # Writing through a mapping changes a file's times only if the page was clean.
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            os.fdatasync(file.fileno())
        digest = digest_of(self.contents())
        if self._current_stamp() == stamp:
            notes.put(key, digest.encode())
        return digest

    def _current_stamp(self) -> str | None:
        """Returns None for a pipe or a small file, which is as quick to read as a note is."""
        with contextlib.suppress(OSError, ValueError):  # Reading it says what is wrong.
            if self.path.stat().st_size >= LEAST_MAPPED_BYTES:
                with self.path.open("rb") as file:  # Only opening makes NFS ask its server.
                    return stamp_of(os.fstat(file.fileno()))
        return None
