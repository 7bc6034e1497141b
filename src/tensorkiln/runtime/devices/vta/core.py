"""The simulator's buffers and its GEMM and ALU loops, which are compiled from the loop IR."""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np

from tensorkiln.base.dtypes import INT8, INT32, INT64, UINT32, Array
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.statements import emit_host
from tensorkiln.codegen.llvm.support import MAIN, support_ir
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.ir import loops
from tensorkiln.ir.expr import Expr, call, cast, const, select
from tensorkiln.ir.index import symbol, variable
from tensorkiln.ir.loops import Block, For, If, Let, Statement, Storage, Store
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import Context
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import AluOp, Instruction, MicroOp, Opcode
from tensorkiln.runtime.library import Library

_FIELDS = (
    *("opcode", "reset", "uop_bgn", "uop_end", "iter_out", "iter_in"),
    *(f"{operand}_factor_{loop}" for operand in MicroOp._fields for loop in ("out", "in")),
    *("alu_opcode", "use_imm", "imm"),
)
"""The words that the native code is given, after the address of each buffer."""


def _buffers(hardware: Vta) -> list[Tensor]:
    """By `Memory`. Weights are held transposed, so that a vector runs along the results."""
    row, square = (hardware.batch, hardware.block), (hardware.block, hardware.block)
    entries = ((), UINT32), (square, INT8), (row, INT8), (row, INT32)
    return [
        Tensor(memory.name, (hardware.entries(memory), *shape), dtype)
        for memory, (shape, dtype) in zip(Memory, entries, strict=False)
    ]


class Core:
    def __init__(self, hardware: Vta) -> None:
        self.buffers: list[Array] = [
            np.zeros([n for n in x.shape if isinstance(n, int)], x.dtype.numpy)
            for x in _buffers(hardware)
        ]
        self._addresses = [buffer.ctypes.data for buffer in self.buffers]
        self._library, pool = _compiled(hardware)
        self._context = (ctypes.c_int64 * Context.SLOTS)()
        self._context[Context.POOL] = pool

    def compute(self, instruction: Instruction) -> None:
        """The caller has checked that every index is inside its buffer."""
        words = [*self._addresses, *(getattr(instruction, name) for name in _FIELDS)]
        self._library.run(self._context, (ctypes.c_int64 * len(words))(*words))


@cache
def _compiled(hardware: Vta) -> tuple[Library, int]:
    cpu = Target().cpu
    sources = support_ir(cpu, False), emit_host(_main(hardware), cpu)
    library = Library([compile_ir(source, cpu).data for source in sources])
    return library, library.pool_create(1)


def _main(hardware: Vta) -> loops.Function:
    buffers = uop, wgt, inp, acc = _buffers(hardware)
    frame = Tensor("frame", (len(buffers) + len(_FIELDS),), INT64)
    field = {name: frame[at] for at, name in enumerate(_FIELDS, len(buffers))}
    size = {name: symbol(name) for name in ("uop_bgn", "uop_end", "iter_out", "iter_in")}
    outer, inner = variable("outer", size["iter_out"]), variable("inner", size["iter_in"])
    step = variable("step", size["uop_end"] - size["uop_bgn"])
    row, lane, term = (variable(*x) for x in zip("rlt", acc.shape[1:] + acc.shape[2:], strict=True))
    dst, src, weights = operands = [symbol(name) for name in MicroOp._fields]
    r, at, k = row.value, lane.value, term.value

    def each_micro_op(body: Statement) -> Statement:
        word, indices = cast(uop[size["uop_bgn"] + step], INT64), []
        for name, bits in zip(operands, hardware.micro_op_bits, strict=True):
            moved = field[f"{name}_factor_out"] * outer + field[f"{name}_factor_in"] * inner
            indices.append(Let(name, (word & (1 << bits) - 1) + moved))
            word >>= bits
        body = Block((*indices, For(row, row.extent, body)))
        for var in (step, inner, outer):
            body = For(var, var.extent, body)
        return body

    def each_lane(store: Store) -> Statement:
        return For(lane, lane.extent, store, loops.VECTORISED)

    def update(value: Expr) -> Statement:
        return each_lane(Store(acc, (dst, r, at), value))

    def alu(right: Expr) -> Statement:
        left, chain = acc[dst, r, at], loops.block([])
        for op in AluOp:
            shifted = select(right < 0, left << -right, left >> right)
            value = shifted if op is AluOp.SHR else call(op.name.lower(), left, right)
            chain = If(field["alu_opcode"].equal(op.value), each_micro_op(update(value)), chain)
        return chain

    sums = Tensor("sums", (hardware.block,), INT32)
    product = cast(inp[src, r, k], INT32) * cast(wgt[weights, k, at], INT32)
    steps = (
        each_lane(Store(sums, (at,), acc[dst, r, at])),
        For(term, term.extent, each_lane(Store(sums, (at,), product, "add")), loops.UNROLLED),
        update(sums[at]),
    )
    gemm = loops.Allocate(sums, Storage.whole(sums), loops.LOCAL, Block(steps))
    work = If(field["use_imm"].equal(1), alu(cast(field["imm"], INT32)), alu(acc[src, r, at]))
    work = If(field["opcode"].equal(Opcode.GEMM.value), each_micro_op(gemm), work)
    body: tuple[Statement, ...] = (
        *(loops.Map(buffer, frame[position]) for position, buffer in enumerate(buffers)),
        *(Let(each, field[name]) for name, each in size.items()),
        If(field["reset"].equal(1), each_micro_op(update(const(0, INT32))), work),
    )
    arguments = Tensor("context", (1,), INT64), frame
    return loops.Function(MAIN, tuple((x, Storage.whole(x)) for x in arguments), (), Block(body))
