"""Reads and appends to files of one JSON object a line, which any number of processes may share."""

from __future__ import annotations

import codecs
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorkiln.base.errors import DatabaseError


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the number and content of each line that is not blank. A missing file has none."""
    try:
        with path.open("rb", buffering=1 << 20) as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # Or the last line could be half written.
            for number, line in enumerate(file, 1):
                # Files that were concatenated can have a byte-order mark on any line.
                if content := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, content
    except FileNotFoundError:
        return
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
