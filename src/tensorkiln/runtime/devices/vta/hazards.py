"""Finds accesses by two modules that no token orders, whichever way the timing happens to fall.

Each module keeps a vector clock: for every module, the last instruction known to have finished.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import VtaModule

Clock: TypeAlias = tuple[int, ...]
_NEVER = -1
_PARTNERS = {Memory.INP: VtaModule.LOAD, Memory.WGT: VtaModule.LOAD, Memory.ACC: VtaModule.STORE}
"""The module that shares each buffer with compute. One of the two writes it, and one reads it."""


@dataclass
class _Moves:
    """Holds the transfers of one kind, and their bounds in DRAM.

    They are mostly of one tensor, so the bounds rule out most overlaps.
    """

    each: list[tuple[VtaModule, int, Array, int]] = field(default_factory=list)
    low: int = 1 << 64
    high: int = 0


class Hazards:
    def __init__(self, hardware: Vta, name_of: Callable[[int], str]) -> None:
        self.clocks: list[Clock] = [(_NEVER,) * len(VtaModule)] * len(VtaModule)
        self._name_of = name_of
        self._touched = {
            x: np.full((len(VtaModule), hardware.entries(x)), _NEVER) for x in _PARTNERS
        }
        self._moves = {memory: _Moves() for memory in Memory}

    def begin(self, module: VtaModule, position: int, tokens: list[Clock]) -> None:
        own = list(self.clocks[module])
        own[module] = position
        self.clocks[module] = tuple(map(max, zip(own, *tokens, strict=True)))

    def touch(self, module: VtaModule, memory: Memory, entries: Array | slice) -> None:
        """Checks and records a module's access to entries of a buffer.

        The caller leaves out what compute reads of ACC, which conflicts with nothing.
        """
        if memory in _PARTNERS:
            other = _PARTNERS[memory] if module is VtaModule.COMPUTE else VtaModule.COMPUTE
            touched = self._touched[memory]
            self.require(module, other, touched[other, entries].max(initial=_NEVER), memory.name)
            touched[module, entries] = self.clocks[module][module]

    def move(self, module: VtaModule, memory: Memory, rows: Array, length: int) -> None:
        """Checks and records a transfer of `length` bytes at each DRAM address in `rows`."""
        low, high = int(rows[0]), int(rows[-1]) + length
        for kind, moves in self._moves.items():
            if (
                (kind is Memory.OUT) != (memory is Memory.OUT)
                and low < moves.high
                and moves.low < high
            ):
                for other, position, its, size in moves.each:
                    if ((rows[:, None] < its + size) & (its < rows[:, None] + length)).any():
                        self.require(module, other, position, "DRAM")
        own = self._moves[memory]
        own.each.append((module, self.clocks[module][module], rows, length))
        own.low, own.high = min(own.low, low), max(own.high, high)

    def require(self, module: VtaModule, other: VtaModule, position: int, place: str) -> None:
        if position > self.clocks[module][other]:
            raise DeviceError(
                f"a hazard on {place}: no token orders it with {self._name_of(position)}"
            )
