"""Reads a package's weights into the kind of memory that compiling gave them.

What every run streams through is copied to huge pages. Tables are mapped from a file in their
places, so that the rows which no run reads take no memory.
"""

import mmap
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.pages import forget_pages, map_file_at
from tensorkiln.base.snapshot import private_copy, snapshot
from tensorkiln.base.stretches import for_each_stretch, joined_checksum, stretches_of
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.memory import address_of, weight_memory


def read_weights(
    file: BinaryIO, start: int, size: int, manifest: Manifest, may_change: bool
) -> tuple[Array, int]:
    """Returns the weights, which end the file, and the checksum that they turn out to have.

    If the file `may_change` in place, what is mapped is a private copy.
    """
    if manifest.has_device or manifest.table_bytes is None:
        return _all_mapped(file, start, may_change)
    weights, descriptor = weight_memory(size), file.fileno()
    address, view = address_of(weights), weights.data
    stretches, mapped, position = [], set[int](), 0
    for first, stop in _whole_pages_of_tables(manifest, size):
        if may_change or start % mmap.PAGESIZE:
            with private_copy(file, start + first, stop - first) as copy:
                map_file_at(address + first, stop - first, copy.fileno(), 0)
        else:
            map_file_at(address + first, stop - first, descriptor, start + first)
        stretches += stretches_of(position, first) + (rows := stretches_of(first, stop))
        mapped.update(stretch.start for stretch in rows)
        position = stop
    stretches += stretches_of(position, size)

    def checksum(stretch: slice) -> int:
        if stretch.start not in mapped:
            os.preadv(descriptor, [view[stretch]], start + stretch.start)
            return zlib.crc32(view[stretch])
        found = zlib.crc32(view[stretch])
        forget_pages(address + stretch.start, stretch.stop - stretch.start)
        return found

    return weights, joined_checksum(stretches, for_each_stretch(checksum, stretches))


def _whole_pages_of_tables(manifest: Manifest, size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for offset, length in manifest.table_spans:
        if offset < position or (position := offset + length) > size:
            raise ValueError("its tables are misplaced")
        first, stop = offset + -offset % mmap.PAGESIZE, position - position % mmap.PAGESIZE
        if first < stop:
            yield first, stop


def _all_mapped(file: BinaryIO, start: int, may_change: bool) -> tuple[Array, int]:
    """Maps weights that only a device will read, or of which the package does not say."""
    mapping = snapshot(file) if may_change else mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    view, checksum = memoryview(mapping)[start:], 0
    for stretch in stretches_of(0, len(view)):
        checksum = zlib.crc32(view[stretch], checksum)
        mapping.madvise(mmap.MADV_DONTNEED)
    return np.frombuffer(view, np.uint8), checksum
