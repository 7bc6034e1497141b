"""Holds the simulator's buffers, and runs its GEMM and ALU loops as native code."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.llvm import llvm
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import AluOp, MicroOp, Opcode, VtaInstruction

_FIELDS = (
    *("opcode", "reset", "uop_bgn", "uop_end", "iter_out", "iter_in"),
    *(f"{operand}_factor_{loop}" for operand in MicroOp._fields for loop in ("out", "in")),
    *("alu_opcode", "use_imm", "imm"),
)
"""The arguments of the function in `core.ll`, after the address of each buffer."""
_Compute = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * len(_FIELDS))


class Core:
    def __init__(self, hardware: Vta) -> None:
        row, square = (hardware.batch, hardware.block), (hardware.block, hardware.block)
        entries = ((), np.uint32), (square, np.int8), (row, np.int8), (row, np.int32)
        self.buffers: list[Array] = [
            np.zeros((hardware.entries(memory), *shape), dtype)
            for memory, (shape, dtype) in zip(Memory, entries, strict=False)
        ]
        """By `Memory`. Weights are held transposed, so that a vector runs along the results."""
        self._addresses = [buffer.ctypes.data for buffer in self.buffers]
        self._compute = _Compute(_compiled(hardware)[1]["compute"])

    def compute(self, instruction: VtaInstruction) -> None:
        """Runs a GEMM or ALU instruction.

        The caller has checked that it has work, and that every index is inside its buffer.
        """
        self._compute(*self._addresses, *(getattr(instruction, name) for name in _FIELDS))


@cache
def _compiled(hardware: Vta) -> tuple[Any, Any]:
    """Returns a JIT and its library. The cache keeps both alive, and so the code too."""
    sizes = {"batch": hardware.batch, "block": hardware.block}
    for operand, bits in zip(MicroOp._fields, hardware.micro_op_bits, strict=True):
        sizes |= {f"{operand}_bits": bits, f"{operand}_mask": (1 << bits) - 1}
    codes = {code.name: code.value for code in (*Opcode, *AluOp)}
    source = Template(files(__package__).joinpath("core.ll").read_text()).substitute(sizes | codes)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler(use_jit_link=True)
    return jit, llvm.JITLibraryBuilder().add_ir(source).export_symbol("compute").link(jit, "core")
