"""Moves between NumPy arrays and the addresses that generated code uses."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError
from tensorkiln.base.text import format_shape

free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))

_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def address_of(array: Array) -> int:
    try:
        # Four times as fast as `array.ctypes`, which counts in a call to a small model.
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):  # It is read-only or empty, or its type is from ml_dtypes.
        return array.ctypes.data


def weight_memory(size: int) -> Array:
    """Returns zeroed bytes that start on a page."""
    try:
        memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"Its constants take {size:,} bytes.") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Streaming weights then needs far fewer page walks.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an array over memory that must outlive it."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def no_memory_for(output: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> InputError:
    """Returns the error for an output that NumPy could not allocate."""
    size = math.prod(shape) * dtype.itemsize
    return InputError(
        f"Output {output!r}: there is no memory for {size} bytes, as {dtype}{format_shape(shape)}."
    )


def adopt(allocation: int, data: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an array over `data`, which lies in a C `allocation` that the array will free."""
    owner = _Allocation(allocation, data, math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, np.asarray(owner))


class _Allocation:
    _free = free  # Module globals may be gone when the last array dies at exit.

    def __init__(self, allocation: int, data: int, size: int) -> None:
        self._allocation = allocation
        self.__array_interface__ = {
            "version": 3,
            "data": (data, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._free(self._allocation)
