"""Maps pages of memory by address, and changes what may be done with them."""

import ctypes
import mmap
import os
import platform

from tensorkiln.base.errors import PackageError

_LIBC = ctypes.CDLL(None)
_MAP_FIXED = 0x10
_mmap = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)(("mmap", _LIBC))
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, use_errno=True)(
    ("mprotect", _LIBC)
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)(("madvise", _LIBC))
unmap_pages = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(("munmap", _LIBC))


def map_pages(size: int) -> tuple[int, int]:
    """Returns the address and the size of zeroed pages, which the caller must `unmap_pages`."""
    size += -size % mmap.PAGESIZE
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (address := _mmap(0, size, access, flags, -1, 0)) == -1:
        raise MemoryError
    return address, size


def map_file_at(address: int, size: int, descriptor: int, offset: int) -> None:
    """Puts a part of a file in the place of pages that are mapped. Writes do not reach the file."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _mmap(address, size, access, flags, descriptor, offset) != address:
        raise MemoryError


def forget_pages(address: int, size: int) -> None:
    """Lets go of resident pages of a file. They are read again if they are used again."""
    _madvise(address, size, mmap.MADV_DONTNEED)


def make_read_only(address: int, size: int) -> None:
    _protect(address, size, mmap.PROT_READ)


def make_executable(address: int, size: int) -> None:
    """Turns pages that have just been written into code, which can no longer be written."""
    if platform.machine() == "aarch64":  # Its instruction cache does not follow stores.
        flush = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        flush(("__clear_cache", ctypes.CDLL("libgcc_s.so.1")))(address, address + size)
    _protect(address, size, mmap.PROT_READ | mmap.PROT_EXEC)


def _protect(address: int, size: int, access: int) -> None:
    if _mprotect(address, size, access):
        raise PackageError(
            f"This system does not let the process load code: {os.strerror(ctypes.get_errno())}."
        )
