"""Holds a kernel's instructions and micro-ops, in the form that a package stores."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.base.errors import DeviceError, PackageError
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import (
    INSTRUCTION_BYTES,
    Opcode,
    VtaInstruction,
    decode,
    fields_of,
)

_COUNTS = struct.Struct("<II")


@dataclass(frozen=True)
class Program:
    instructions: bytes
    micro_ops: bytes
    bases: bytes
    """For each instruction, what its `dram_base` counts from: 0 for the micro-ops, and from 1 for
    the kernel's tensors."""

    def to_bytes(self) -> bytes:
        counts = _COUNTS.pack(len(self.bases), len(self.micro_ops) // 4)
        return counts + self.instructions + self.micro_ops + self.bases

    @classmethod
    def from_bytes(cls, data: bytes) -> Program:
        count, micro_ops = _COUNTS.unpack_from(data.ljust(_COUNTS.size))
        middle = _COUNTS.size + count * INSTRUCTION_BYTES
        if len(data) != (end := middle + 4 * micro_ops) + count:
            raise PackageError("A program for the accelerator is damaged.")
        return cls(data[_COUNTS.size : middle], data[middle:end], data[end:])

    def decoded(self, hardware: Vta) -> list[VtaInstruction]:
        starts = range(0, len(self.instructions), INSTRUCTION_BYTES)
        return [decode(self.instructions[at : at + INSTRUCTION_BYTES], hardware) for at in starts]

    def relocated(self, addresses: Sequence[int], hardware: Vta) -> bytes:
        """Returns the instructions, for micro-ops and tensors at these byte addresses."""
        if any(address % hardware.alignment for address in addresses):
            raise DeviceError(f"A tensor does not start on a multiple of {hardware.alignment}.")
        positions = {name: at for name, at, _ in fields_of(hardware, Opcode.LOAD)}
        words = np.frombuffer(self.instructions, "<i8").copy()
        moves = np.flatnonzero(words[::2] & 7 <= Opcode.STORE)
        memories = words[2 * moves] >> positions["memory_type"] & 7
        starts = np.array(addresses)[np.frombuffer(self.bases, np.uint8)[moves]]
        entries = starts // np.array(list(map(hardware.entry_bytes, Memory)))[memories]
        words[2 * moves] += entries << positions["dram_base"]
        return words.tobytes()
