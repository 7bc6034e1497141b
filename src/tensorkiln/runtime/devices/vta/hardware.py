"""Describes the parameters of a VTA accelerator, and what follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from tensorkiln.base.errors import TargetError
from tensorkiln.base.target_syntax import OptionReaders, read_count, read_switch

SIZES = {
    "log-batch": 0,
    "log-block": 4,
    "log-uop-buff-size": 15,
    "log-inp-buff-size": 15,
    "log-wgt-buff-size": 18,
    "log-acc-buff-size": 17,
}
INSTRUCTIONS = {"acc8-load": 1, "alu-mul": 1, "wide-shift": 1}
"""Whether it has what only some designs do. A `vta_config.json` need not say."""
DEFAULTS = SIZES | INSTRUCTIONS
"""Each is an option of the target, and in capitals a key of `vta_config.json`."""
HARDWARE_OPTIONS: OptionReaders = {
    **dict.fromkeys(SIZES, partial(read_count, 0, 30)),
    **dict.fromkeys(INSTRUCTIONS, read_switch),
}
MOST_NARROW_SHIFT = 15
"""Without `wide-shift`, an amount is five bits with a sign."""

DRAM_BYTES_PER_CYCLE = 8
CYCLE_NANOSECONDS = 10
"""A nominal 100 MHz, for wherever cycles have to be given as a time."""
_LEAST_DEPTH = 2


class Memory(IntEnum):
    """Numbers the memories as instructions name them."""

    UOP = 0
    WGT = 1
    INP = 2
    ACC = 3
    OUT = 4
    """The low bytes of the accumulators."""
    ACC8 = 5
    """The accumulators, loaded from int8."""

    @property
    def buffer(self) -> Memory:
        return min(self, Memory.ACC)


@dataclass(frozen=True)
class Vta:
    batch: int
    block: int
    buffer_bytes: tuple[int, ...]
    """By `Memory.buffer`."""
    has_acc8_load: bool
    has_alu_mul: bool
    has_wide_shift: bool

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Vta:
        """Reads a target's options, and raises `TargetError` if no such VTA can be built."""
        given = DEFAULTS | dict(options)
        options = {name: read(name, given[name]) for name, read in HARDWARE_OPTIONS.items()}
        sizes = {name: 1 << options[name] for name in SIZES}
        buffers = (sizes[f"log-{name}-buff-size"] for name in ("uop", "wgt", "inp", "acc"))
        has = (bool(options[name]) for name in INSTRUCTIONS)
        hardware = cls(sizes["log-batch"], sizes["log-block"], tuple(buffers), *has)
        if flaw := hardware._flaw():
            raise TargetError(f"No VTA can be built like this: {flaw}.")
        return hardware

    def lanes(self, memory: Memory) -> int:
        """Returns the number of elements in one entry."""
        rows = self.block if memory is Memory.WGT else self.batch
        return 1 if memory is Memory.UOP else rows * self.block

    def entry_bytes(self, memory: Memory) -> int:
        """Returns the bytes that one entry takes in DRAM."""
        return self.lanes(memory) * (4 if memory in (Memory.UOP, Memory.ACC) else 1)

    def entries(self, memory: Memory) -> int:
        return self.buffer_bytes[memory.buffer] // self.entry_bytes(memory.buffer)

    def index_bits(self, memory: Memory) -> int:
        return self.entries(memory).bit_length() - 1

    @property
    def micro_op_bits(self) -> tuple[int, int, int]:
        """Returns the widths of a micro-op's destination, source and weight indices.

        An ALU finds its source in ACC.
        """
        acc, inp, wgt = map(self.index_bits, (Memory.ACC, Memory.INP, Memory.WGT))
        return acc, max(acc, inp), wgt

    @property
    def alignment(self) -> int:
        """Returns the multiple of bytes that a tensor must start on, as addresses count entries."""
        return max(map(self.entry_bytes, Memory))

    def _flaw(self) -> str | None:
        # What the two words of an instruction leave for each buffer's indices.
        most_bits = {Memory.UOP: 13, Memory.WGT: 15, Memory.INP: 15, Memory.ACC: 11}
        for memory, most in most_bits.items():
            holds = (
                f"the {memory.name} buffer of {self.buffer_bytes[memory]:,} bytes holds "
                f"{self.entries(memory):,} entries of {self.entry_bytes(memory):,}"
            )
            if self.index_bits(memory) < _LEAST_DEPTH:
                return f"{holds}, and needs at least {1 << _LEAST_DEPTH}"
            if self.index_bits(memory) > most:
                return f"{holds}, and a 128-bit instruction can address {1 << most:,}"
        if sum(bits := self.micro_op_bits) > 32:
            return f"a micro-op has 32 bits, and its indices need {' + '.join(map(str, bits))}"
        return None
