"""Reads and writes a tuning database: a folder of three files, all of it held in memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec

from tensorkiln.base.errors import DatabaseError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.notices import warn
from tensorkiln.base.target import Target
from tensorkiln.database.lines import (
    FILE_NAMES,
    append_lines,
    check_folder,
    numbered_lines,
    read_lines,
)
from tensorkiln.database.records import (
    FORMAT_VERSION,
    Line,
    Plan,
    Record,
    StoredWorkload,
    device_of,
    kernel_key,
    trace_text,
)
from tensorkiln.graph.workload import Workload
from tensorkiln.targets.common.problem import Problem

FILES: dict[type[Line], str] = dict(zip((StoredWorkload, Record, Plan), FILE_NAMES, strict=True))
_DECODERS = {kind: msgspec.json.Decoder(kind) for kind in (Line, *FILES)}
_MOST_WARNINGS = 20


class Database:
    """Holds workloads, records and plans. One without a folder lives only in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.workloads: dict[str, Workload] = {}
        self.records: list[Record] = []
        self.plans: list[Plan] = []
        self.damage: list[str] = []
        """Where each line that was skipped is, and what is wrong with it."""
        self._sources: dict[int, tuple[str, int]] = {}
        self._by_workload: dict[str, list[Record]] = {}

    @classmethod
    def open(cls, folder: Path, *, create: bool = False) -> Database:
        check_folder(folder, create)
        database = cls(folder)
        database._read_files(folder, read_lines)
        database.warn_of_damage()
        if create:
            _make_folder(folder)
            for kind in (StoredWorkload, Record):  # To fail now, and not after the first trials.
                append_lines(folder / FILES[kind], ())
        return database

    @classmethod
    def from_contents(cls, folder: Path, contents: Mapping[str, bytes]) -> Database:
        """Parses a folder's files, which were read earlier, and does not `warn_of_damage`."""
        database = cls(folder)
        database._read_files(folder, lambda path: numbered_lines(BytesIO(contents[path.name])))
        return database

    @classmethod
    def of(cls, entries: Iterable[Mapping[str, Any]]) -> Database:
        """Makes a database from the objects that the files' lines would hold, in any order."""
        database = cls()
        for number, entry in enumerate(entries, 1):
            try:
                kind = StoredWorkload if "key" in entry else Plan if "graph" in entry else Record
                line = json.dumps(dict(entry)).encode()
            except (TypeError, ValueError) as error:
                database.damage.append(f"entry:{number}: it is not a JSON object: {error}")
            else:
                database._read(kind, line, "entry", number)
        database.warn_of_damage()
        return database

    def _read_files(
        self, folder: Path, lines_of: Callable[[Path], Iterable[tuple[int, bytes]]]
    ) -> None:
        for kind, name in FILES.items():
            source = str(folder / name)
            for number, line in lines_of(folder / name):
                self._read(kind, line, source, number)

    def _read(self, kind: type[Line], line: bytes, source: str, number: int) -> None:
        try:
            try:
                entry = _DECODERS[kind].decode(line)
            except msgspec.ValidationError:  # A later version may have other fields.
                _check_version(_DECODERS[Line].decode(line), source, number)
                raise
            _check_version(entry, source, number)
            self._keep(entry)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            self.damage.append(f"{source}:{number}: {error}")
        else:
            if kind is not StoredWorkload:
                self._sources[id(entry)] = source, number

    def _keep(self, entry: Line) -> None:
        if isinstance(entry, Record):
            self.records.append(entry)
            self._by_workload.setdefault(entry.workload, []).append(entry)
        elif isinstance(entry, Plan):
            self.plans.append(entry)
        elif isinstance(entry, StoredWorkload):
            workload = Workload.from_json(json.loads(bytes(entry.workload)))
            if workload.key != entry.key:
                raise ValueError("the workload does not match its key")
            self.workloads[entry.key] = workload

    def warn_of_damage(self) -> None:
        for damage in self.damage[:_MOST_WARNINGS]:
            warn(f"Skipped {damage}")
        if (more := len(self.damage) - _MOST_WARNINGS) > 0:
            warn(f"Skipped {more:,} more lines. `validate` lists them.")

    def source_of(self, entry: Record | Plan) -> str:
        """Returns an entry's file and line, if it was read from one."""
        source, number = self._sources.get(id(entry), ("new", 0))
        return f"{Path(source).name}:{number}"

    def add(self, entries: Sequence[Record | Plan], workloads: Iterable[Workload]) -> None:
        """Adds entries, and appends them to the files if there is a folder.

        `workloads` must include every one that the entries name and the database lacks.
        """
        new = dict.fromkeys(each for each in workloads if each.key not in self.workloads)
        lines: list[Line] = [*map(_stored, new), *entries]
        for kind, name in FILES.items():
            encoded = [msgspec.json.encode(line) for line in lines if type(line) is kind]
            if encoded and self.folder:
                append_lines(self.folder / name, encoded)
        for line in lines:
            self._keep(line)

    def records_of(self, workload: Workload, target: Target) -> list[Record]:
        device = device_of(target)
        return [each for each in self._by_workload.get(workload.key, ()) if each.device == device]

    def winners(self, problem: Problem) -> list[Record]:
        """Returns a problem's records that won a contest and have not lost or failed since.

        The fastest is first.
        """
        wanted, records = kernel_key(problem), self.records_of(problem.workload, problem.target)
        verdicts = (r for r in records if r.status != "measured" and r.kernel_key == wanted)
        latest = {
            (record.algorithm, trace_text(json.loads(bytes(record.trace)))): record
            for record in sorted(verdicts, key=lambda record: record.timestamp)
        }
        winners = (record for record in latest.values() if record.status == "won")
        return sorted(winners, key=lambda record: (record.ratio, record.seconds))

    def write_copy(self, folder: Path, entries: Sequence[Record | Plan]) -> None:
        """Makes a database of these entries and every workload."""
        _make_folder(folder)
        lines: list[Line] = [*map(_stored, self.workloads.values()), *entries]
        for kind, name in FILES.items():
            with atomic_write(folder / name) as file:
                file.writelines(msgspec.json.encode(x) + b"\n" for x in lines if type(x) is kind)


def _stored(workload: Workload) -> StoredWorkload:
    return StoredWorkload(FORMAT_VERSION, workload.key, msgspec.Raw(workload.text.encode()))


def _check_version(line: Line, source: str, number: int) -> None:
    if line.version > FORMAT_VERSION:
        raise DatabaseError(
            f"{source}:{number} has format version {line.version}, and this release of Tensorkiln "
            f"reads up to version {FORMAT_VERSION}. Upgrade Tensorkiln."
        )


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DatabaseError(f"Cannot make the folder {folder}: {error.strerror}.") from None
