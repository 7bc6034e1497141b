"""Simulates a VTA: three modules that take their instructions in order, and wait for tokens.

docs/vta.md defines the cycle model.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.vta.board import Activity, Board, Span
from tensorkiln.runtime.devices.vta.core import Core
from tensorkiln.runtime.devices.vta.disassembler import describe
from tensorkiln.runtime.devices.vta.dram import Dram
from tensorkiln.runtime.devices.vta.execution import Execution
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.hazards import Clock, Hazards
from tensorkiln.runtime.devices.vta.isa import (
    INSTRUCTION_BYTES,
    Opcode,
    VtaInstruction,
    VtaModule,
    decode,
)

_ROUNDING = 1e-6


class Simulator(Board):
    name = "The VTA simulator"

    def __init__(self, hardware: Vta) -> None:
        self.hardware, self.dram, self.core = hardware, Dram(hardware.alignment), Core(hardware)

    def allocate(self, size: int) -> int | None:
        return self.dram.allocate(size)

    def free(self, address: int) -> None:
        self.dram.free(address)

    def write(self, address: int, data: bytes) -> None:
        self.dram.view(address, len(data))[:] = np.frombuffer(data, np.uint8)

    def read(self, address: int, size: int) -> bytes:
        return self.dram.view(address, size).tobytes()

    def run(self, address: int, count: int) -> Activity:
        data, stream = self.read(address, count * INSTRUCTION_BYTES), list[VtaInstruction]()
        for start in range(0, len(data), INSTRUCTION_BYTES):
            try:
                stream.append(decode(data[start : start + INSTRUCTION_BYTES], self.hardware))
            except ValueError:
                raise DeviceError(f"VTA instruction {len(stream)} has no known opcode.") from None
        if [n for n, each in enumerate(stream) if each.opcode == Opcode.FINISH] != [count - 1]:
            raise DeviceError("A VTA stream must have one FINISH, as its last instruction.")
        return _Run(self, stream).finish()


@dataclass
class _Work:
    position: int
    start: float
    left: float
    """The cycles that it still needs, if it has DRAM to itself."""
    uses_dram: bool


class _Run:
    def __init__(self, simulator: Simulator, stream: list[VtaInstruction]) -> None:
        self._stream, self._activity, self._now = stream, Activity(), 0.0
        self._hazards = Hazards(simulator.hardware, self._name)
        parts = simulator.hardware, simulator.core, simulator.dram
        self._execution = Execution(*parts, self._hazards, self._activity.counters)
        self._waiting = [deque(n for n, x in enumerate(stream) if x.module is m) for m in VtaModule]
        self._last = [max(positions, default=-1) for positions in self._waiting]
        self._busy: dict[VtaModule, _Work] = {}
        self._tokens: dict[tuple[int, int], deque[Clock]] = {
            (a, b): deque() for a in VtaModule for b in VtaModule if abs(a - b) == 1
        }
        """By the module that pushes, and the one that pops."""

    def finish(self) -> Activity:
        while True:
            for module in VtaModule:
                if module not in self._busy and self._waiting[module]:
                    self._try_to_start(module)
            if not self._busy:
                break
            self._advance()
        if stuck := [self._name(positions[0]) for positions in self._waiting if positions]:
            raise DeviceError(f"VTA is in deadlock: no token will come for {' or '.join(stuck)}.")
        for (pusher, _), tokens in self._tokens.items():
            if tokens:
                raise DeviceError(f"Nothing pops the token of VTA {self._name(tokens[0][pusher])}.")
        self._activity.cycles = math.ceil(self._now - _ROUNDING)
        return self._activity

    def _name(self, position: int) -> str:
        return f"instruction {position} ({describe(self._stream[position])})"

    def _queues(self, position: int, pops: bool) -> list[deque[Clock]]:
        i, queues = self._stream[position], []
        flags = (i.pop_prev, i.pop_next) if pops else (i.push_prev, i.push_next)
        for other, is_set in zip((i.module - 1, i.module + 1), flags, strict=True):
            if is_set and (other, i.module) not in self._tokens:
                raise DeviceError(f"VTA {self._name(position)} names a queue that does not exist.")
            if is_set:
                queues.append(self._tokens[(other, i.module) if pops else (i.module, other)])
        return queues

    def _try_to_start(self, module: VtaModule) -> None:
        position = self._waiting[module][0]
        instruction, queues = self._stream[position], self._queues(position, pops=True)
        if not all(queues):
            return
        self._waiting[module].popleft()
        self._hazards.begin(module, position, [queue.popleft() for queue in queues])
        try:
            cycles = self._execution.execute(instruction)
            for other in VtaModule if instruction.opcode == Opcode.FINISH else ():
                self._hazards.require(module, other, self._last[other], "the end of the run")
        except DeviceError as error:
            raise DeviceError(f"VTA {self._name(position)}: {error}.") from None
        self._busy[module] = _Work(position, self._now, cycles, instruction.is_transfer)

    def _advance(self) -> None:
        """Moves time on to when the next instruction ends. Transfers share DRAM equally."""
        sharers = sum(work.uses_dram for work in self._busy.values())
        paces = {module: sharers if x.uses_dram else 1 for module, x in self._busy.items()}
        elapsed = min(work.left * paces[module] for module, work in self._busy.items())
        self._now += elapsed
        for module, work in list(self._busy.items()):
            work.left -= elapsed / paces[module]
            if work.left <= _ROUNDING:
                del self._busy[module]
                for queue in self._queues(work.position, pops=False):
                    queue.append(self._hazards.clocks[module])
                title = _title(self._stream[work.position])
                self._activity.timeline.append(Span(module, work.start, self._now, title))


def _title(instruction: VtaInstruction) -> str:
    if instruction.opcode == Opcode.LOAD and instruction.x_size:
        return f"LOAD {Memory(instruction.memory_type).name}"
    return "RESET" if instruction.reset else Opcode(instruction.opcode).name
