"""Turns the bytes of instructions and micro-ops into text."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import (
    TOKEN_FLAGS,
    AluOp,
    Opcode,
    VtaInstruction,
    decode_micro_op,
)
from tensorkiln.runtime.devices.vta.program import Program


def disassemble(program: Program, hardware: Vta, tensors: Sequence[str]) -> str:
    """Returns a program as text. `tensors` are the names of the kernel's arguments."""
    names = [f"{name}+" for name in ("micro-ops", *tensors)]
    pairs = zip(program.decoded(hardware), program.bases, strict=True)
    lines = [
        f"{number:5}  {each.module.name.lower():7}  {describe(each, names[base])}"
        for number, (each, base) in enumerate(pairs)
    ]
    lines.append("micro-ops:")
    for number, word in enumerate(np.frombuffer(program.micro_ops, "<u4").tolist()):
        lines.append("{:5}  dst={} src={} wgt={}".format(number, *decode_micro_op(word, hardware)))
    return "\n".join(lines) + "\n"


def describe(instruction: VtaInstruction, origin: str = "") -> str:
    i, words = instruction, [Opcode(instruction.opcode).name]
    if i.is_transfer:
        words += _name(Memory, i.memory_type), f"sram={i.sram_base}", f"dram={origin}{i.dram_base}"
        words += f"size={i.y_size}x{i.x_size}", f"stride={i.x_stride}"
        if any(pads := (i.y_pad_0, i.y_pad_1, i.x_pad_0, i.x_pad_1)):
            words.append("pad={},{},{},{}".format(*pads))
    elif i.opcode != Opcode.FINISH:
        is_alu = i.opcode == Opcode.ALU
        words += [_name(AluOp, i.alu_opcode)] * is_alu + ["reset"] * i.reset
        words += f"uops={i.uop_bgn}:{i.uop_end}", f"loops={i.iter_out}x{i.iter_in}"
        words.append(f"dst={i.dst_factor_out},{i.dst_factor_in}")
        if not i.reset:
            words.append(
                f"imm={i.imm}" if i.use_imm else f"src={i.src_factor_out},{i.src_factor_in}"
            )
            words += [f"wgt={i.wgt_factor_out},{i.wgt_factor_in}"] * (not is_alu)
    return " ".join(words + [flag for flag in TOKEN_FLAGS if getattr(i, flag)])


def _name(names: type[IntEnum], number: int) -> str:
    return next((each.name for each in names if each == number), f"#{number}")
