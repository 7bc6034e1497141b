"""Turns a function of the loop IR into a VTA program.

Every size is known, so the loops around the tensorised nests run now, and the stream is final.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.base.dtypes import INT8
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.expr import FALSE, TRUE, Call, Const, Expr, Guard, Load
from tensorkiln.ir.instructions import Strides
from tensorkiln.ir.loops import Allocate, For, Function, Statement, Storage
from tensorkiln.ir.node import Substitution
from tensorkiln.ir.tensor import Indices, Tensor
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import AluOp, Opcode, VtaInstruction
from tensorkiln.runtime.devices.vta.program import Program
from tensorkiln.targets.vta import selection, vocabulary
from tensorkiln.targets.vta.nests import StridedAccess, StridedNest, Sweep, number
from tensorkiln.targets.vta.stream import Operation, encode_stream, interleaved
from tensorkiln.targets.vta.vocabulary import widened_load

_MEMORIES = {scope: memory for memory, scope in vocabulary.BUFFERS.items()}


class _Element(NamedTuple):
    tensor: Tensor
    indices: Indices


@dataclass(frozen=True)
class _Step:
    """Holds one kind of instruction over one nest. Its first tensor is the one on the chip."""

    kind: VtaInstruction
    tensors: tuple[Tensor, ...]
    sweep: Sweep


def emit_program(function: Function, hardware: Vta) -> Program:
    """Converts a function to a program. Raises `ScheduleError` if the hardware cannot run it."""
    operations = list(_VtaLowering(function, hardware).run(function.body, {}, ()))
    try:
        return encode_stream(operations, hardware)
    except ValueError as error:
        raise ScheduleError(str(error)) from None


class _VtaLowering:
    def __init__(self, function: Function, hardware: Vta) -> None:
        self._hardware = hardware
        self._arguments = {tensor: n for n, (tensor, _) in enumerate(function.buffers, 1)}
        self._storage: dict[Tensor, Storage] = dict(function.buffers)
        self._memory: dict[Tensor, Memory] = {}
        self._owners: dict[Tensor, Hashable] = {}
        """Which copy of each buffer the current thread has."""
        self._addresses: dict[Hashable, int] = {}
        self._used = dict.fromkeys(vocabulary.BUFFERS, 0)
        self._spoiled: set[Hashable] = set()
        """The ALU works in place, so these no longer hold their tensors."""
        self._steps: dict[int, tuple[Expr, list[_Step], list[Tensor]]] = {}

    def run(
        self, statement: Statement, values: Mapping[Any, int], thread: tuple[int, ...]
    ) -> Iterator[Operation]:
        match statement:
            case loops.Block(body):
                for child in body:
                    yield from self.run(child, values, thread)
            case loops.If(condition, body, otherwise):
                holds = _truth(Substitution(values)(condition))
                yield from self.run(body if holds else otherwise, values, thread)
            case Allocate():
                self._allocate(statement, thread)
                yield from self.run(statement.body, values, thread)
            case For(kind=vocabulary.DMA | vocabulary.GEMM | vocabulary.ALU):
                yield from self._nest(statement, Substitution(values))
            case For(var, extent, body, kind):
                turns = [{**values, var: n} for n in range(number(Substitution(values)(extent)))]
                if kind is vocabulary.VIRTUAL_THREAD:
                    own = [list(self.run(body, x, (*thread, x[var]))) for x in turns]
                    yield from interleaved(own)
                else:
                    for turn in turns:
                        yield from self.run(body, turn, thread)
            case _:
                raise ScheduleError("VTA computes only what is tensorised")

    def _allocate(self, allocation: Allocate, thread: tuple[int, ...]) -> None:
        tensor, memory = allocation.tensor, _MEMORIES.get(allocation.scope)
        if memory is None:
            raise ScheduleError(f"{tensor.name} is {allocation.scope.name}, which VTA lacks")
        self._storage[tensor], self._memory[tensor] = allocation.storage, memory
        owner = self._owners[tensor] = tensor, thread
        if owner not in self._addresses:
            self._addresses[owner] = self._used[memory]
            self._used[memory] += -(
                -number(allocation.storage.size) // self._hardware.lanes(memory)
            )
            if self._used[memory] > (room := self._hardware.entries(memory)):
                raise ScheduleError(
                    f"with {tensor.name}, the tiles need {self._used[memory]} entries of the "
                    f"{memory.name} buffer, which has {room}"
                )

    def _nest(self, outermost: For, bind: Substitution) -> Iterator[Operation]:
        if id(outermost) not in self._steps:
            nest = StridedNest(outermost)
            choose: Callable[[StridedNest], Iterator[_Step]] = {
                vocabulary.DMA.name: self._load,
                vocabulary.GEMM.name: self._multiply,
                vocabulary.ALU.name: self._finish,
            }[outermost.kind.name]
            steps = list(choose(nest))
            changed = [x.tensors[0] for x in steps if x.kind.opcode == Opcode.ALU]
            self._steps[id(outermost)] = nest.condition, steps, changed
        condition, steps, changed = self._steps[id(outermost)]
        if _truth(bind(condition)):
            for step in steps:
                yield from self._operations(step, bind)
            self._spoiled.update(self._owners[tensor] for tensor in changed)

    def _operations(self, step: _Step, bind: Substitution) -> Iterator[Operation]:
        axes, starts, has_data = step.sweep.at(bind)
        if any(axis.extent < 1 for axis in axes):
            return
        kind, owners = step.kind, tuple(self._owners[x] for x in step.tensors if x in self._owners)
        for position, owner in enumerate(owners):
            starts[position] += self._addresses[owner]
        if kind.opcode == Opcode.LOAD or kind.reset:
            self._spoiled.discard(owners[0])
        elif not self._spoiled.isdisjoint(owners):
            raise ScheduleError("the ALU has overwritten a buffer that is read again")
        if kind.is_transfer:
            reads, writes = ((), owners) if kind.opcode == Opcode.LOAD else (owners, ())
            for each in selection.transfers(kind, axes, starts[0], starts[1], has_data):
                yield Operation(each, reads, writes, self._arguments[step.tensors[1]])
        else:
            capacity = self._hardware.entries(Memory.UOP)
            for each, micro_ops in selection.computations(kind, axes, starts, capacity):
                yield Operation(each, owners[1:], owners[:1], micro_ops=micro_ops)

    def _step(
        self,
        nest: StridedNest,
        kind: VtaInstruction,
        elements: Sequence[_Element],
        memories: Sequence[Memory | None],
        inside: Expr = TRUE,
    ) -> _Step:
        """Builds one instruction's step.

        `memories` says where each element must be: None is DRAM.
        """
        for (tensor, _), memory in zip(elements, memories, strict=True):
            if self._memory.get(tensor) is not memory:
                place = "DRAM" if memory is None else f"the {memory.name} buffer"
                raise ScheduleError(f"{Opcode(kind.opcode).name} needs {tensor.name} in {place}")
        hardware, block = self._hardware, self._hardware.block
        sizes = [hardware.lanes(x or memories[0] or Memory.ACC) for x in memories]
        accesses = [
            StridedAccess(self._storage[tensor].offset(indices), size)
            for (tensor, indices), size in zip(elements, sizes, strict=True)
        ]
        lanes: dict[Strides, int]
        if kind.opcode == Opcode.GEMM and not kind.reset:
            lanes = dict(vocabulary.GEMM.axes(hardware.batch, block))
        else:
            lanes = {(block,) * len(sizes): sizes[0] // block, (1,) * len(sizes): block}
        tensors = tuple(tensor for tensor, _ in elements)
        return _Step(kind, tensors, nest.sweep(accesses, lanes, inside))

    def _load(self, nest: StridedNest) -> Iterator[_Step]:
        store = nest.store
        inside, load = (
            store.value.operands[:2] if isinstance(store.value, Guard) else (TRUE, store.value)
        )
        buffer = self._memory.get(store.tensor, Memory.INP)
        is_narrow = store.tensor.dtype is INT8
        if not isinstance(load, Load) or not (is_narrow or buffer is Memory.ACC):
            raise ScheduleError(f"the {buffer.name} buffer cannot load {store.value}")
        memory = Memory.ACC8 if buffer is Memory.ACC and is_narrow else buffer
        if memory is Memory.ACC8 and not self._hardware.has_acc8_load:
            raise ScheduleError("this VTA cannot load int8 into its accumulators")
        elements = _Element(store.tensor, store.indices), _element(load)
        kind = VtaInstruction(Opcode.LOAD, memory_type=memory)
        yield self._step(nest, kind, elements, (buffer, None), inside)

    def _multiply(self, nest: StridedNest) -> Iterator[_Step]:
        store, sums = nest.store, _Element(nest.store.tensor, nest.store.indices)
        if not store.combine:
            yield self._step(nest, VtaInstruction(Opcode.GEMM, reset=1), [sums], [Memory.ACC])
            return
        loads = min(vocabulary.GEMM.matches(store.value), key=self._starts_with_weights)
        elements = [sums, *map(_element, loads)]
        yield self._step(nest, VtaInstruction(Opcode.GEMM), elements, vocabulary.GEMM_MEMORIES)

    def _starts_with_weights(self, loads: Sequence[Load]) -> bool:
        return self._memory.get(loads[0].tensor) is Memory.WGT

    def _finish(self, nest: StridedNest) -> Iterator[_Step]:
        steps: list[_Step] = []
        held = self._compute(nest, nest.store.value.operands[0], steps, set())
        yield from steps
        elements = held, _Element(nest.store.tensor, nest.store.indices)
        kind = VtaInstruction(Opcode.STORE, memory_type=Memory.OUT)
        yield self._step(nest, kind, elements, (Memory.ACC, None))

    def _compute(
        self, nest: StridedNest, value: Expr, steps: list[_Step], changed: set[Tensor]
    ) -> _Element:
        """Adds the steps for a value, and says which accumulators then hold it."""
        if widened_load(value) is not None:
            if (element := _element(value)).tensor in changed:
                raise ScheduleError(
                    f"the ALU has overwritten {element.tensor.name} before it is read"
                )
            return element
        if not isinstance(value, Call) or value.op not in vocabulary.ALU_OPERATORS:
            raise ScheduleError(f"the ALU cannot compute {value}")
        op, (left, right) = value.op, value.operands
        if op == "mul" and not self._hardware.has_alu_mul:
            raise ScheduleError("this VTA's ALU cannot multiply")
        if op == "shl":
            is_negated = isinstance(right, Call) and right.op == "neg"
            op, right = "shr", right.operands[0] if is_negated else -right
        elif op != "shr" and not _is_whole(left, nest):
            left, right = right, left
        if not _is_whole(left, nest):
            raise ScheduleError(f"{value} has no accumulators of its own")
        kind = VtaInstruction(Opcode.ALU, alu_opcode=AluOp[op.upper()])
        elements = [self._compute(nest, left, steps, changed)]
        changed.add(elements[0].tensor)
        if isinstance(right, Const):
            kind.use_imm, kind.imm = 1, int(right.value)
        else:
            # The Chisel design takes a shift's direction from this field, even when it is unused.
            kind.imm = -(value.op == "shl")
            elements.append(self._compute(nest, right, steps, changed))
        steps.append(self._step(nest, kind, elements, [Memory.ACC] * len(elements)))
        return elements[0]


def _element(value: Expr) -> _Element:
    load = widened_load(value)
    assert load is not None
    return _Element(load.tensor, load.operands)


def _is_whole(value: Expr, nest: StridedNest) -> bool:
    return value.reads and all(loop.var in value.variables for loop in nest.loops)


def _truth(condition: Expr) -> bool:
    if condition is not TRUE and condition is not FALSE:
        raise ScheduleError(f"{condition} is not known when the instructions are made")
    return condition is TRUE
