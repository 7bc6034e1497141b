"""Applies an instruction to the simulator's memories, with every access checked first."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.vta.core import Core
from tensorkiln.runtime.devices.vta.dram import Dram
from tensorkiln.runtime.devices.vta.hardware import (
    DRAM_BYTES_PER_CYCLE,
    MOST_NARROW_SHIFT,
    Memory,
    Vta,
)
from tensorkiln.runtime.devices.vta.hazards import Hazards
from tensorkiln.runtime.devices.vta.isa import (
    PIPELINE,
    AluOp,
    Opcode,
    VtaInstruction,
    decode_micro_op,
)

_LOADED = {*Memory} - {Memory.OUT}


class Execution:
    """Carries out the instructions of one run."""

    def __init__(
        self, hardware: Vta, core: Core, dram: Dram, hazards: Hazards, counters: dict[str, int]
    ) -> None:
        self._hardware, self._core, self._dram = hardware, core, dram
        self._hazards, self._counters = hazards, counters

    def execute(self, instruction: VtaInstruction) -> float:
        """Executes an instruction, and returns the cycles it takes if nothing else uses DRAM."""
        if not instruction.is_transfer:
            return 0 if instruction.opcode == Opcode.FINISH else self._compute(instruction)
        if not instruction.x_size:
            return 0
        move = self._load if instruction.opcode == Opcode.LOAD else self._store
        return move(instruction) / DRAM_BYTES_PER_CYCLE

    def _load(self, i: VtaInstruction) -> int:
        if i.memory_type not in _LOADED:
            raise DeviceError("nothing can be loaded into that memory")
        memory = Memory(i.memory_type)
        if memory is Memory.ACC8 and not self._hardware.has_acc8_load:
            raise DeviceError("this VTA cannot load int8 into its accumulators")
        tile = self._tile(i, memory.buffer)
        tile[...] = 0
        if not i.y_size:
            return 0
        data = self._rows(i, memory).view(np.int8 if memory is Memory.ACC8 else tile.dtype)
        data = data.reshape(i.y_size, i.x_size, *tile.shape[2:])
        inside = tile[i.y_pad_0 : i.y_pad_0 + i.y_size, i.x_pad_0 : i.x_pad_0 + i.x_size]
        inside[...] = data.swapaxes(2, 3) if memory is Memory.WGT else data
        self._counters[f"{memory.buffer.name.lower()}_load_nbytes"] += data.nbytes
        return int(data.nbytes)

    def _store(self, i: VtaInstruction) -> int:
        if i.memory_type != Memory.OUT or i.y_pad_0 or i.y_pad_1 or i.x_pad_0 or i.x_pad_1:
            raise DeviceError("only OUT can be stored, and without padding")
        if not i.y_size:
            return 0
        data = self._tile(i, Memory.ACC).astype(np.uint8)
        self._rows(i, Memory.OUT)[...] = data.reshape(i.y_size, -1)
        self._counters["out_store_nbytes"] += data.nbytes
        return data.nbytes

    def _tile(self, i: VtaInstruction, buffer: Memory) -> Array:
        height, width = i.y_pad_0 + i.y_size + i.y_pad_1, i.x_pad_0 + i.x_size + i.x_pad_1
        entries = slice(i.sram_base, i.sram_base + height * width)
        self._check_inside(buffer, entries.stop)
        self._hazards.touch(i.module, buffer, entries)
        whole = self._core.buffers[buffer]
        return whole[entries].reshape(height, width, *whole.shape[1:])

    def _rows(self, i: VtaInstruction, memory: Memory) -> Array:
        size = self._hardware.entry_bytes(memory)
        start, stride, length = i.dram_base * size, i.x_stride * size, i.x_size * size
        span = self._dram.view(start, (i.y_size - 1) * stride + length)
        self._hazards.move(i.module, memory, start + stride * np.arange(i.y_size), length)
        return np.ndarray((i.y_size, length), np.uint8, span, strides=(stride, 1))

    def _compute(self, i: VtaInstruction) -> int:
        self._check_inside(Memory.UOP, i.uop_end)
        if (cycles := i.iter_out * i.iter_in * (i.uop_end - i.uop_bgn)) <= 0:
            return 0
        if i.opcode == Opcode.ALU and i.alu_opcode > max(AluOp):
            raise DeviceError("the ALU has no such operation")
        is_alu = i.opcode == Opcode.ALU and not i.reset
        if is_alu and i.alu_opcode == AluOp.MUL and not self._hardware.has_alu_mul:
            raise DeviceError("this VTA's ALU cannot multiply")
        factors = (
            (i.dst_factor_out, i.dst_factor_in),
            (i.src_factor_out, i.src_factor_in),
            (i.wgt_factor_out, i.wgt_factor_in),
        )
        micro_ops = self._core.buffers[Memory.UOP][i.uop_bgn : i.uop_end].tobytes()
        dst, src, wgt = _entries(self._hardware, micro_ops, i.iter_out, i.iter_in, factors)
        shared = {Memory.ACC: dst}
        if i.opcode == Opcode.GEMM and not i.reset:
            shared |= {Memory.INP: src, Memory.WGT: wgt}
        elif not i.reset and not i.use_imm:
            self._check_inside(Memory.ACC, src[-1] + 1)
        for memory, entries in shared.items():
            self._check_inside(memory, entries[-1] + 1)
            self._hazards.touch(i.module, memory, entries)
        if is_alu and i.alu_opcode == AluOp.SHR and not self._hardware.has_wide_shift:
            amounts = np.asarray(i.imm if i.use_imm else self._core.buffers[Memory.ACC][src])
            if amounts.max() > MOST_NARROW_SHIFT or amounts.min() < ~MOST_NARROW_SHIFT:
                raise DeviceError(f"this VTA shifts by {~MOST_NARROW_SHIFT} to {MOST_NARROW_SHIFT}")
        self._core.compute(i)
        self._counters[f"{'reset' if i.reset else Opcode(i.opcode).name.lower()}_counter"] += cycles
        return cycles

    def _check_inside(self, buffer: Memory, end: int) -> None:
        if end > (count := self._hardware.entries(buffer)):
            raise DeviceError(
                f"it overruns the {buffer.name} buffer: it reaches entry {end - 1} of {count}"
            )


@lru_cache(maxsize=4096)
def _entries(
    hardware: Vta, micro_ops: bytes, outer: int, inner: int, factors: tuple[tuple[int, int], ...]
) -> list[Array]:
    """Returns the entries that each of the micro-ops' three indices takes, sorted."""
    words = np.frombuffer(micro_ops, np.uint32).tolist()
    indices = np.array([decode_micro_op(word, hardware) for word in words]).T
    if any((indices[0, gap:] == indices[0, :-gap]).any() for gap in range(1, PIPELINE)):
        raise DeviceError("a micro-op has the destination of one of the two before it")
    found = []
    for entries, steps in zip(indices, factors, strict=True):
        for count, factor in zip((outer, inner), steps, strict=True):
            entries = np.unique(
                np.add.outer(np.unique(entries), np.unique(factor * np.arange(count)))
            )
        found.append(entries)
    return found
