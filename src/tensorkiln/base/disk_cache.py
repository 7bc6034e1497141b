"""Keeps entries on disk within a limit. Any number of processes may share them, with no lock."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tensorkiln.base.files import TEMPORARY_PREFIX, atomic_write, cache_folder

_BLOCK_BYTES = 4096
_DIGEST_BYTES = 32

_folders_warned_about: set[Path] = set()


class CacheEntry(NamedTuple):
    used_ns: int
    size: int
    path: Path


class DiskCache:
    """Maps keys to files, and forgets the least recently used once it outgrows `limit_bytes`.

    It never fails: whatever cannot be read or is damaged is a miss, and what cannot be written is
    dropped. An entry is only ever replaced whole or removed, so one that is open does not change.
    """

    warns = True
    """Whether a folder that cannot be written is worth a warning."""

    def __init__(self, kind: str, limit_bytes: int, root: Path | None = None) -> None:
        self.folder, self._suffix = (root or cache_folder()) / f"{kind}s", f".{kind}"
        self.limit_bytes, self._limit_blocks = limit_bytes, limit_bytes // _BLOCK_BYTES
        self._kept_blocks = self._limit_blocks * 3 // 4
        """Evicting frees a quarter of the limit, so that its scan is rare."""
        # This file grows by a byte for each block written, so its length tells every process how
        # full the cache is without a look at the entries.
        self._tally = self.folder / "tally"

    def get(self, key: str) -> bytes | None:
        path = self.use(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        data = entry[_DIGEST_BYTES:]
        return data if entry[:_DIGEST_BYTES] == _digest(path, data) else None

    def put(self, key: str, data: bytes) -> None:
        entry = _digest(self._path(key), data) + data
        self.write(key, len(entry), lambda file: file.write(entry))

    def use(self, key: str) -> Path:
        """Marks an entry as used, and returns where it would be. The caller checks its content."""
        path = self._path(key)
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return path

    def can_hold(self, size: int) -> bool:
        return _blocks(size) <= self._kept_blocks

    def write(self, key: str, size: int, fill: Callable[[BinaryIO], object]) -> None:
        """Has `fill` write an entry of `size` bytes, unless that is too large to keep."""
        if not self.can_hold(size):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._tally.open("ab", buffering=0) as tally:
                # Counting first means that a kill can only make the next scan come early.
                tally.write(bytes(_blocks(size)))
                if tally.tell() > self._limit_blocks:
                    tally.truncate(self._evict(self._kept_blocks - _blocks(size)) + _blocks(size))
            with atomic_write(self._path(key)) as file:
                fill(file)
        except OSError as error:
            self._warn_once(error)

    def entries(self) -> list[CacheEntry]:
        """Lists the entries, and the temporary files of any process that was killed as it wrote."""
        entries = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in self.folder.iterdir():
                if path.suffix == self._suffix or path.name.startswith(TEMPORARY_PREFIX):
                    with contextlib.suppress(FileNotFoundError):
                        status = path.stat()
                        entries.append(CacheEntry(status.st_mtime_ns, status.st_size, path))
        return entries

    def clear(self) -> None:
        """Removes every entry, and nothing else that the folder has. Raises `OSError`."""
        for entry in self.entries():
            entry.path.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._tally.unlink()

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return self.folder / f"{name}{self._suffix}"

    def _evict(self, most_blocks: int) -> int:
        """Removes the oldest entries, and returns the blocks that are left."""
        entries = sorted(self.entries())
        used = sum(_blocks(entry.size) for entry in entries)
        for entry in entries:
            if used <= most_blocks:
                break
            entry.path.unlink(missing_ok=True)
            used -= _blocks(entry.size)
        return used

    def _warn_once(self, error: OSError) -> None:
        if self.warns and self.folder.parent not in _folders_warned_about:
            _folders_warned_about.add(self.folder.parent)
            warnings.warn(
                f"Cannot write the cache in {self.folder}: {error.strerror}. Models will be "
                "compiled again next time. Set TENSORKILN_CACHE_DIR to a writable folder.",
                stacklevel=4,
            )


def _digest(path: Path, data: bytes) -> bytes:
    # With the name in it, a sound entry that was copied over another is a miss too.
    return hashlib.sha256(path.name.encode() + data).digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)
