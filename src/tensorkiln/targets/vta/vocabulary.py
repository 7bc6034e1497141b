"""Declares what VTA adds to the schedule's vocabulary: its buffers, threads and instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.ir.expr import Call, Const, Expr, Guard, Load, const
from tensorkiln.ir.instructions import DeclaredInstruction, Instruction, sum_of_products
from tensorkiln.ir.loops import LoopKind, Scope
from tensorkiln.ir.tensor import Reducer, Tensor
from tensorkiln.runtime.devices.vta.hardware import Memory
from tensorkiln.schedule import Vocabulary

ALU_OPERATORS = ("min", "max", "add", "mul", "shr", "shl")

BUFFERS = {
    memory: Scope(f"vta.{memory.name.lower()}", max_bytes=1 << 30)
    for memory in (Memory.INP, Memory.WGT, Memory.ACC)
}
VIRTUAL_THREAD = LoopKind("vta.thread", concurrent=True, bounded=True)
"""Each iteration has its own copy of the buffers inside, and their instructions are interleaved."""


def widened_load(value: Expr) -> Load | None:
    """Returns the load behind a value, which the hardware extends from int8 as it reads it."""
    if isinstance(value, Call) and (value.op, value.dtype) == ("cast", INT32):
        return load if isinstance(load := value.operands[0], Load) and load.dtype is INT8 else None
    return value if isinstance(value, Load) else None


def _is_copy(value: Expr, reducer: Reducer | None) -> bool:
    if isinstance(value, Guard) and value.operands[2] is const(0, value.dtype):
        value = value.operands[1]
    return not reducer and isinstance(value, Load) and value.dtype in (INT8, INT32)


def _is_epilogue(value: Expr, reducer: Reducer | None) -> bool:
    if reducer or not isinstance(value, Call) or (value.op, value.dtype) != ("cast", INT8):
        return False
    return _is_arithmetic(value.operands[0])


def _is_arithmetic(value: Expr) -> bool:
    if isinstance(value, Const) or widened_load(value) is not None:
        return value.dtype is INT32
    is_known = isinstance(value, Call) and value.op in (*ALU_OPERATORS, "neg")
    return is_known and all(map(_is_arithmetic, value.operands))


@dataclass(frozen=True, kw_only=True)
class Programmable(Instruction):
    """Stands for a unit that can compute many expressions, and so has no single meaning."""

    accepts: Callable[[Expr, Reducer | None], bool]
    does: str

    def refusal(self, value: Expr, reducer: Reducer | None) -> str | None:
        return None if self.accepts(value, reducer) else self.does


def _matrix_product(batch: int = 1, block: int = 16) -> Tensor:
    return sum_of_products(INT8, INT8, INT32, batch, block, block)


GEMM = DeclaredInstruction("vta.gemm", meaning=_matrix_product)
GEMM_MEMORIES = Memory.ACC, Memory.INP, Memory.WGT
"""It needs its result and its operands there."""
DMA = Programmable("vta.dma", accepts=_is_copy, does="copies a tensor, with zeros around it")
ALU = Programmable(
    "vta.alu",
    accepts=_is_epilogue,
    does=f"applies {', '.join(ALU_OPERATORS)} to int32, and stores the result as int8",
)

VOCABULARY = Vocabulary([VIRTUAL_THREAD], BUFFERS.values(), [DMA, GEMM, ALU])
