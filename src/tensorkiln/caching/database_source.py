"""Holds a tuning database as it was given, and parses it only when something has to be compiled."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.base.remembering import question_of, remembered
from tensorkiln.caching.source_file import digest_of
from tensorkiln.database.lines import FILE_NAMES, check_folder, read_whole

if TYPE_CHECKING:
    from tensorkiln.database.store import Database


class DatabaseSource:
    def __init__(self, folder: Path) -> None:
        """Reads the files, and raises and warns as `Database.open` does."""
        check_folder(folder)
        self._folder = folder
        self._contents = {name: read_whole(folder / name) for name in FILE_NAMES}
        self._opened: Database | None = None
        digests = (digest_of(memoryview(content)) for content in self._contents.values())
        self.digest = " ".join([str(folder), *digests])
        """Names the contents, and the folder too, because warnings do."""
        remembered(question_of("database", self.digest), lambda: self.opened().warn_of_damage())

    def opened(self) -> Database:
        if self._opened is None:
            from tensorkiln.database.store import Database

            self._opened = Database.from_contents(self._folder, self._contents)
        return self._opened
