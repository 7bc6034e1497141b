"""Goes through many bytes a stretch at a time, on several cores."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from tensorkiln.base import host

_Result = TypeVar("_Result")

_STRETCH_BYTES = 2 << 20
"""A huge page, and little enough to be still in a cache when it is read a second time."""
_STRETCHES_PER_THREAD = 4
_MOST_THREADS = 8
_CRC_POLYNOMIAL, _CRC_ONE = 0xEDB88320, 1 << 31
"""The bits of a CRC are reflected, so that the highest is the constant term."""


def stretches_of(start: int, stop: int) -> list[slice]:
    """Cuts a span at each multiple of a stretch's size."""
    cuts = range(start - start % _STRETCH_BYTES, stop if start < stop else 0, _STRETCH_BYTES)
    return [slice(max(cut, start), min(cut + _STRETCH_BYTES, stop)) for cut in cuts]


def for_each_stretch(work: Callable[[slice], _Result], stretches: Sequence[slice]) -> list[_Result]:
    """Returns the results in order. The work must release the GIL, and be safe to repeat."""
    wanted = min(len(stretches) // _STRETCHES_PER_THREAD, _MOST_THREADS)
    if wanted > 1 and (threads := min(wanted, host.usable_cores())) > 1:
        with contextlib.suppress(RuntimeError):  # No thread can start, as when Python is exiting.
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(work, stretches))
    return list(map(work, stretches))


def checksum_of(data: memoryview) -> int:
    """Returns what `zlib.crc32` does."""
    stretches = stretches_of(0, data.nbytes)
    return joined_checksum(stretches, for_each_stretch(lambda x: zlib.crc32(data[x]), stretches))


def joined_checksum(stretches: Iterable[slice], checksums: Iterable[int]) -> int:
    """Returns the CRC-32 of stretches end to end, from that of each. Python's zlib cannot."""
    joined = 0
    for stretch, checksum in zip(stretches, checksums, strict=True):
        joined = _product(joined, _power_of_x(8 * (stretch.stop - stretch.start))) ^ checksum
    return joined


@lru_cache(maxsize=256)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _CRC_ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _product(_product(root, root), _CRC_ONE >> exponent % 2)


def _product(first: int, second: int) -> int:
    """Multiplies two polynomials, modulo that of the CRC."""
    product = 0
    for power in range(32):
        if first & _CRC_ONE >> power:
            product ^= second
        second = second >> 1 ^ _CRC_POLYNOMIAL * (second & 1)
    return product
