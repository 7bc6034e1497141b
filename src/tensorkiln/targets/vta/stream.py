"""Puts operations in one stream: interleaves threads, loads micro-ops, and places tokens."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import (
    MicroOp,
    Opcode,
    VtaInstruction,
    VtaModule,
    encode,
    encode_micro_op,
)
from tensorkiln.runtime.devices.vta.program import Program


@dataclass(frozen=True)
class Operation:
    instruction: VtaInstruction
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()
    """Allocations on the chip, none of which overlap."""
    base: int = 0
    """As in `Program.bases`."""
    micro_ops: tuple[MicroOp, ...] = ()


def interleaved(threads: Sequence[Sequence[Operation]]) -> Iterator[Operation]:
    """Yields the operations of the threads in turns.

    A turn loads operands and uses them, so one thread loads while the other computes.
    """
    for turns in itertools.zip_longest(*map(_turns, threads), fillvalue=()):
        for turn in turns:
            yield from turn


def _turns(operations: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    turn, has_multiplied = list[Operation](), False
    for operation in operations:
        instruction = operation.instruction
        # A reset waits for the store before it, and would hold up the other thread meanwhile.
        if has_multiplied and (instruction.module is VtaModule.LOAD or instruction.reset):
            yield turn
            turn, has_multiplied = [], False
        turn.append(operation)
        has_multiplied |= instruction.opcode == Opcode.GEMM and not instruction.reset
    yield turn


def encode_stream(operations: Sequence[Operation], hardware: Vta) -> Program:
    """Encodes a stream that does what the operations would do one after another."""
    stores = {
        x for each in operations if each.instruction.opcode == Opcode.STORE for x in each.reads
    }
    ordered = [*operations, Operation(VtaInstruction(Opcode.FINISH), writes=tuple(stores))]
    _place_tokens(ordered)
    stream, table = _with_micro_op_loads(ordered, hardware.entries(Memory.UOP))
    return Program(
        b"".join(encode(each.instruction, hardware) for each in stream),
        np.array([encode_micro_op(op, hardware) for op in table], "<u4").tobytes(),
        bytes(each.base for each in stream),
    )


def _place_tokens(operations: Sequence[Operation]) -> None:
    """Has each operation wait for the last conflicting one of a neighbouring module.

    It does not if its module already has. Tokens therefore leave each queue in the order that they
    enter it, and all point forwards, so the stream cannot deadlock.
    """
    last_read: dict[tuple[Hashable, int], int] = {}
    last_written: dict[tuple[Hashable, int], int] = {}
    awaited: dict[tuple[int, int], int] = {}
    for position, each in enumerate(operations):
        module = each.instruction.module
        for other, pop, push in (
            (module - 1, "pop_prev", "push_next"),
            (module + 1, "pop_next", "push_prev"),
        ):
            conflicts = [last_written.get((x, other), -1) for x in each.reads + each.writes]
            conflicts += (last_read.get((x, other), -1) for x in each.writes)
            if (latest := max(conflicts, default=-1)) > awaited.get((module, other), -1):
                awaited[module, other] = latest
                setattr(each.instruction, pop, 1)
                setattr(operations[latest].instruction, push, 1)
        last_read.update(((x, module), position) for x in each.reads)
        last_written.update(((x, module), position) for x in each.writes)


def _with_micro_op_loads(
    operations: Sequence[Operation], capacity: int
) -> tuple[list[Operation], list[MicroOp]]:
    """Adds the loads of micro-ops, and returns the stream and the table that they read.

    A micro-kernel stays on the chip until the buffer is full. Its loads need no token.
    """
    stream, table = list[Operation](), list[MicroOp]()
    in_dram: dict[tuple[MicroOp, ...], int] = {}
    on_chip: dict[tuple[MicroOp, ...], int] = {}
    used = 0
    for each in operations:
        if kernel := each.micro_ops:
            if kernel not in in_dram:
                in_dram[kernel] = len(table)
                table += kernel
            if kernel not in on_chip:
                if used + len(kernel) > capacity:
                    on_chip, used = {}, 0
                load = VtaInstruction(
                    Opcode.LOAD, memory_type=Memory.UOP, y_size=1, x_size=len(kernel)
                )
                load.sram_base, load.dram_base = used, in_dram[kernel]
                stream.append(Operation(load))
                on_chip[kernel], used = used, used + len(kernel)
            each.instruction.uop_bgn = on_chip[kernel]
            each.instruction.uop_end = on_chip[kernel] + len(kernel)
        stream.append(each)
    return stream, table
