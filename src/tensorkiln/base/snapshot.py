"""Reads a large file so that nothing which happens to it afterwards shows.

A mapping of the file itself would follow whatever overwrites it, and kill the process with SIGBUS
once it is cut short. So a copy is mapped, which has no name by which anything could reach it.
"""

import errno
import mmap
import os
import tempfile
from typing import BinaryIO


def snapshot(file: BinaryIO) -> mmap.mmap:
    """Maps a private copy of a regular file, read-only. Only the pages that are read are resident.

    The copy is in the temporary folder or, if that cannot take it, in memory. Raises `OSError`.
    """
    try:
        with tempfile.TemporaryFile() as copy:
            return _mapped_copy(file, copy.fileno())
    except OSError:
        with os.fdopen(os.memfd_create("tensorkiln"), "r+b") as copy:
            return _mapped_copy(file, copy.fileno())


def _mapped_copy(file: BinaryIO, copy: int) -> mmap.mmap:
    before, copied = os.fstat(file.fileno()), 0
    while count := os.sendfile(copy, file.fileno(), copied, 1 << 26):
        copied += count
    if copied != before.st_size or os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
        raise OSError(errno.EBUSY, "It changed while it was being read")
    return mmap.mmap(copy, 0, access=mmap.ACCESS_READ)
