"""Stores a CUDA program as a cubin, with the PTX from which a newer GPU's driver can build one."""

from __future__ import annotations

import struct
from typing import NamedTuple

_MAGIC = b"TKCU"
_HEADER = struct.Struct("<4sI")
"""The magic, and the size of the cubin. The PTX follows the cubin."""


class CudaCode(NamedTuple):
    cubin: bytes
    ptx: bytes

    def to_bytes(self) -> bytes:
        return _HEADER.pack(_MAGIC, len(self.cubin)) + self.cubin + self.ptx

    @classmethod
    def from_bytes(cls, data: bytes) -> CudaCode:
        """Reads a program. One of format 1 is a bare cubin."""
        if not data.startswith(_MAGIC):
            return cls(data, b"")
        end = _HEADER.size + _HEADER.unpack_from(data)[1]
        return cls(data[_HEADER.size : end], data[end:])
