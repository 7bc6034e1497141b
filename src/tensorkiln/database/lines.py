"""Reads and appends to files of one JSON object a line, which any number of processes may share."""

from __future__ import annotations

import codecs
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorkiln.base.errors import DatabaseError

FILE_NAMES = ("database_workload.json", "database_tuning_record.json", "database_graph_plan.json")


def check_folder(folder: Path, may_be_new: bool = False) -> None:
    if folder.exists() and not folder.is_dir():
        raise DatabaseError(f"{folder} is a file, and a tuning database is a folder.")
    if not may_be_new and not any((folder / name).exists() for name in FILE_NAMES):
        raise DatabaseError(f"There is no tuning database in {folder}. `tune` makes one.")


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the number and content of each line that is not blank. A missing file has none."""
    with suppress(FileNotFoundError), _reading(path) as file:
        yield from numbered_lines(file)


def read_whole(path: Path) -> bytes:
    with suppress(FileNotFoundError), _reading(path) as file:
        return file.read()
    return b""


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(file, 1):
        # Files that were concatenated can have a byte-order mark on any line.
        if content := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, content


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb", buffering=1 << 20) as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # Or the last line could be half written.
            yield file
    except FileNotFoundError:
        raise
    except OSError as error:
        raise DatabaseError(f"Cannot read {path}: {error.strerror}.") from None


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Appends lines, starting on a fresh one even after a writer that was killed in mid-line."""
    data = b"".join(line + b"\n" for line in lines)
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            is_fresh = not data or not size or os.pread(file.fileno(), 1, size - 1) == b"\n"
            file.write(data if is_fresh else b"\n" + data)
    except OSError as error:
        raise DatabaseError(f"Cannot write {path}: {error.strerror}.") from None
