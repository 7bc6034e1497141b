"""Caches compiled kernels on disk."""

from functools import cache
from pathlib import Path

import llvmlite

from tensorkiln.base.disk_cache import DiskCache
from tensorkiln.base.fingerprint import source_fingerprint

DEFAULT_LIMIT_BYTES = 512 << 20


class KernelCache(DiskCache):
    """Holds kernels. The caller puts `compiler_fingerprint()` into its keys."""

    def __init__(self, folder: Path | None = None, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        super().__init__("kernel", limit_bytes, folder)


@cache
def compiler_fingerprint() -> str:
    """Returns a text that changes whenever the compiler's source or LLVM does."""
    from tensorkiln.base.llvm import llvm

    return f"{source_fingerprint()} {llvmlite.__version__} {llvm.llvm_version_info}"
