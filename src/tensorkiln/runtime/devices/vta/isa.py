"""Defines vTA's 128-bit instructions and 32-bit micro-ops, and their encoding."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from tensorkiln.runtime.devices.vta.hardware import Memory, Vta

PIPELINE = 3
"""A micro-op may not have the destination of either of the two before it."""
INSTRUCTION_BYTES = 16
MOST_PADDING = 15
IMMEDIATES = range(-(1 << 15), 1 << 15)
TOKEN_FLAGS = ("pop_prev", "pop_next", "push_prev", "push_next")


class Opcode(IntEnum):
    LOAD = 0
    STORE = 1
    GEMM = 2
    FINISH = 3
    ALU = 4


class AluOp(IntEnum):
    MIN = 0
    MAX = 1
    ADD = 2
    SHR = 3
    MUL = 4


class VtaModule(IntEnum):
    """Numbers the modules in the order that `prev` and `next` follow."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2


@dataclass(slots=True)
class VtaInstruction:
    """Holds an instruction's fields, by VTA's names. Those that its opcode lacks stay zero."""

    opcode: int
    pop_prev: int = 0
    pop_next: int = 0
    push_prev: int = 0
    push_next: int = 0
    memory_type: int = 0
    sram_base: int = 0
    dram_base: int = 0
    y_size: int = 0
    x_size: int = 0
    x_stride: int = 0
    y_pad_0: int = 0
    y_pad_1: int = 0
    x_pad_0: int = 0
    x_pad_1: int = 0
    reset: int = 0
    uop_bgn: int = 0
    uop_end: int = 0
    iter_out: int = 0
    iter_in: int = 0
    dst_factor_out: int = 0
    dst_factor_in: int = 0
    src_factor_out: int = 0
    src_factor_in: int = 0
    wgt_factor_out: int = 0
    wgt_factor_in: int = 0
    alu_opcode: int = 0
    use_imm: int = 0
    imm: int = 0

    @property
    def is_transfer(self) -> bool:
        return self.opcode in (Opcode.LOAD, Opcode.STORE)

    @property
    def module(self) -> VtaModule:
        if self.opcode == Opcode.LOAD and self.memory_type in (Memory.INP, Memory.WGT):
            return VtaModule.LOAD
        return VtaModule.STORE if self.opcode == Opcode.STORE else VtaModule.COMPUTE


class MicroOp(NamedTuple):
    dst: int
    src: int = 0
    wgt: int = 0


class Field(NamedTuple):
    name: str
    position: int
    bits: int


@cache
def fields_of(hardware: Vta, opcode: int) -> tuple[Field, ...]:
    """Returns where an opcode's fields lie, or raises `ValueError` if it does not exist."""
    uop, acc, inp, wgt = map(hardware.index_bits, (Memory.UOP, Memory.ACC, Memory.INP, Memory.WGT))

    def factors(**bits: int) -> dict[str, int]:
        return {f"{x}_factor_{loop}": n for x, n in bits.items() for loop in ("out", "in")}

    first = {"opcode": 3, **dict.fromkeys(TOKEN_FLAGS, 1)}
    loops = {"reset": 1, "uop_bgn": uop, "uop_end": uop + 1, "iter_out": 14, "iter_in": 14}
    match Opcode(opcode):
        case Opcode.LOAD | Opcode.STORE:
            first |= {"memory_type": 3, "sram_base": 16, "dram_base": 32}
            second = dict.fromkeys(("y_size", "x_size", "x_stride"), 16)
            second |= dict.fromkeys(("y_pad_0", "y_pad_1", "x_pad_0", "x_pad_1"), 4)
        case Opcode.GEMM:
            first, second = first | loops, factors(dst=acc, src=inp, wgt=wgt)
        case Opcode.ALU:
            first |= loops
            second = factors(dst=acc, src=acc) | {"alu_opcode": 3, "use_imm": 1, "imm": 16}
        case Opcode.FINISH:
            second = {}
    fields = []
    for position, word in ((0, first), (64, second)):
        for name, bits in word.items():
            fields.append(Field(name, position, bits))
            position += bits
    return tuple(fields)


def encode(instruction: VtaInstruction, hardware: Vta) -> bytes:
    """Returns an instruction's bytes, or raises `ValueError` if a field cannot hold its value."""
    word = 0
    for name, position, bits in fields_of(hardware, instruction.opcode):
        value = int(getattr(instruction, name))
        if value not in (IMMEDIATES if name == "imm" else range(1 << bits)):
            raise ValueError(f"{name} has {bits} bits, which cannot hold {value}")
        word |= value % (1 << bits) << position
    return word.to_bytes(INSTRUCTION_BYTES, "little")


def decode(data: bytes, hardware: Vta) -> VtaInstruction:
    word = int.from_bytes(data, "little")
    fields = fields_of(hardware, word & 7)
    instruction = VtaInstruction(
        **{name: word >> at & (1 << bits) - 1 for name, at, bits in fields}
    )
    instruction.imm -= instruction.imm >> 15 << 16
    return instruction


def encode_micro_op(op: MicroOp, hardware: Vta) -> int:
    dst, src, wgt = hardware.micro_op_bits
    if op.dst >> dst or op.src >> src or op.wgt >> wgt:
        raise ValueError(f"{op} lies outside the buffers")
    return op.dst | op.src << dst | op.wgt << dst + src


def decode_micro_op(word: int, hardware: Vta) -> MicroOp:
    dst, src, wgt = hardware.micro_op_bits
    return MicroOp(word % (1 << dst), (word >> dst) % (1 << src), (word >> dst + src) % (1 << wgt))
