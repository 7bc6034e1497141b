"""Holds the small answers that let a cached model start without `onnx` or LLVM."""

import os

from tensorkiln.base.disk_cache import DiskCache
from tensorkiln.base.errors import TensorkilnError

LIMIT_VARIABLE = "TENSORKILN_PACKAGE_CACHE_MIB"

_DEFAULT_PACKAGE_MIB = 8192
_NOTE_BYTES = 64 << 20


def package_limit_bytes() -> int:
    """Returns how much the cache may hold of whole packages. With 0, it keeps no notes either."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_PACKAGE_MIB)
    if not text.isdecimal():
        raise TensorkilnError(f"{LIMIT_VARIABLE} is a whole number of MiB, not {text!r}.")
    return int(text) << 20


class NoteCache(DiskCache):
    warns = False  # A note is cheap to make again, and a package that is lost has its own warning.

    def __init__(self) -> None:
        super().__init__("note", _NOTE_BYTES if package_limit_bytes() else 0)

    def get(self, key: str) -> bytes | None:
        return super().get(key) if self.limit_bytes else None
