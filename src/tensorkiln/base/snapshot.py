"""Reads a large file so that nothing which happens to it afterwards shows.

A mapping of the file itself would follow whatever overwrites it, and kill the process with SIGBUS
once it is cut short. So a copy is mapped, which has no name by which anything could reach it.
"""

import errno
import mmap
import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from tensorkiln.base.dtypes import Array


class _Copy(mmap.mmap):
    """Maps a nameless file read-only, so that its pages can be dropped and read again."""


def snapshot(file: BinaryIO) -> mmap.mmap:
    """Maps a private copy of a regular file, read-only. Only the pages that are read are resident.

    Raises `OSError`.
    """
    with private_copy(file, 0, os.fstat(file.fileno()).st_size) as copy:
        return _Copy(copy.fileno(), 0, access=mmap.ACCESS_READ)


def private_copy(file: BinaryIO, start: int, size: int) -> BinaryIO:
    """Copies a part of a file to the temporary folder or, if that cannot take it, to memory."""
    import tempfile  # It is slow to import, and most loads make no copy.

    try:
        return _filled(tempfile.TemporaryFile(), file, start, size)
    except OSError:
        return _filled(os.fdopen(os.memfd_create("tensorkiln"), "r+b"), file, start, size)


def _filled(copy: BinaryIO, file: BinaryIO, start: int, size: int) -> BinaryIO:
    try:
        before, copied = os.fstat(file.fileno()), 0
        while count := os.sendfile(
            copy.fileno(), file.fileno(), start + copied, min(size - copied, 1 << 26)
        ):
            copied += count
        if copied != size or os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
            raise OSError(errno.EBUSY, "It changed while it was being read")
    except BaseException:
        copy.close()
        raise
    return copy


def spilled(array: Array) -> Array:
    """Moves an array to the temporary folder, if that can take it, so that it is not resident."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as copy:
            copy.write(array.reshape(-1).view(np.uint8).data)
            copy.flush()
            mapping = _Copy(copy.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return array
    return np.frombuffer(mapping, array.dtype).reshape(array.shape)


def drop_pages(views: Iterable[Array | memoryview]) -> None:
    """Lets go of the resident pages of each copy that one of these views is of. Data stays."""
    for copy in {id(owner): owner for owner in map(_owner, views)}.values():
        if isinstance(copy, _Copy):
            copy.madvise(mmap.MADV_DONTNEED)


def _owner(view: object) -> object:
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view
