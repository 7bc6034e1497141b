"""Caches compiled kernels on disk. Any number of processes may share the cache, with no lock."""

import contextlib
import hashlib
import os
import warnings
from functools import cache
from pathlib import Path

import llvmlite

from tensorkiln.base.files import TEMPORARY_PREFIX, atomic_write, cache_folder

DEFAULT_LIMIT_BYTES = 512 << 20

_BLOCK_BYTES = 4096
_DIGEST_BYTES = 32
_ENTRY_SUFFIX = ".kernel"

_folders_warned_about: set[Path] = set()


class KernelCache:
    """Maps keys to bytes, and forgets the least recently used once it outgrows `limit_bytes`.

    It never fails: whatever cannot be read or is damaged is a miss, and what cannot be written is
    dropped. The caller puts `compiler_fingerprint()` into its keys.
    """

    def __init__(self, folder: Path | None = None, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = (folder or cache_folder()) / "kernels"
        self._limit_blocks = limit_bytes // _BLOCK_BYTES
        # This file grows by a byte for each block written, so its length tells every process how
        # full the cache is without a look at the entries.
        self._tally = self.folder / "tally"

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        data = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(path, data):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        entry = _digest(path, data) + data
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(entry)
            with self._tally.open("ab", buffering=0) as tally:
                tally.write(bytes(_blocks(len(entry))))
                if tally.tell() > self._limit_blocks:
                    tally.truncate(self._evict())
        except OSError as error:
            self._warn_once(error)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return self.folder / f"{name}{_ENTRY_SUFFIX}"

    def _evict(self) -> int:
        """Frees a quarter of the limit, so that this scan is rare. Returns the blocks left."""
        entries = []
        for path in self.folder.iterdir():
            # A process that was killed while writing leaves its temporary file, which ages out too.
            if path.suffix == _ENTRY_SUFFIX or path.name.startswith(TEMPORARY_PREFIX):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, _blocks(status.st_size), path))
        used = sum(blocks for _, blocks, _ in entries)
        for _, blocks, path in sorted(entries):
            if used <= self._limit_blocks * 3 // 4:
                break
            path.unlink(missing_ok=True)
            used -= blocks
        return used

    def _warn_once(self, error: OSError) -> None:
        if self.folder not in _folders_warned_about:
            _folders_warned_about.add(self.folder)
            warnings.warn(
                f"Cannot write the kernel cache in {self.folder}: {error.strerror}. Kernels will "
                "be compiled again next time. Set TENSORKILN_CACHE_DIR to a writable folder.",
                stacklevel=3,
            )


@cache
def compiler_fingerprint() -> str:
    """Returns a text that changes whenever the compiler's source or LLVM does."""
    from tensorkiln.base.llvm import llvm

    return f"{source_fingerprint()} {llvmlite.__version__} {llvm.llvm_version_info}"


@cache
def source_fingerprint() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*")):
        if path.is_file() and path.parent.name != "__pycache__":
            content = path.read_bytes()
            digest.update(f"{path.relative_to(package)} {len(content)}\n".encode() + content)
    return digest.hexdigest()


def _digest(path: Path, data: bytes) -> bytes:
    # With the name in it, a sound entry that was copied over another is a miss too.
    return hashlib.sha256(path.name.encode() + data).digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)
