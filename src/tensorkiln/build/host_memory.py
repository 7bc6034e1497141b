"""Where the host program keeps tensors.

Those of fixed size share one planned arena. The others share the context's slots, which grow at
run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.base.dtypes import FLOAT64, INT64
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.build.host_code import HostCode
from tensorkiln.build.weights import Weights
from tensorkiln.codegen.memory_plan import Arena
from tensorkiln.graph.ir import Value
from tensorkiln.ir.expr import Expr, const, local
from tensorkiln.ir.index import LIMIT, high
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.host import ALIAS
from tensorkiln.runtime.abi import Context

ARENA_SLOT, WORKSPACE_SLOT = 0, 1
ARENA = local("arena", INT64)


@dataclass(eq=False)
class Buffer:
    address: Expr
    offset: int | None = None
    """Its place in the arena, if it is there."""
    slot: int | None = None
    """Its slot, if that is to be reused after it."""
    holders: int = 0
    """How many values that are still needed live in it."""


class HostMemory:
    def __init__(self, code: HostCode, weights: Weights) -> None:
        self.arena = Arena()
        self.slots = WORKSPACE_SLOT + 1
        self.buffers: dict[Value, Buffer] = {}
        self._code, self._weights = code, weights
        self._free_slots: list[int] = []
        self._result_slots: dict[Value, int] = {}

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def take_slot(self) -> int:
        return self._free_slots.pop() if self._free_slots else self.new_slot()

    def release_slot(self, slot: int) -> None:
        self._free_slots.append(slot)

    def take_bytes(self, size: int) -> Buffer:
        offset = self.arena.take(size)
        return Buffer(ARENA + offset, offset=offset)

    def release(self, buffer: Buffer) -> None:
        """One holder lets go of it."""
        buffer.holders -= 1
        if buffer.holders == 0:
            self.discard(buffer)

    def discard(self, buffer: Buffer) -> None:
        if buffer.offset is not None:
            self.arena.release(buffer.offset)
        elif buffer.slot is not None:
            self.release_slot(buffer.slot)

    def send_to_address(self, result: Value, address: Expr) -> None:
        """Has a graph's result, which is yet to be computed, written there."""
        self.buffers[_written(result)] = Buffer(address)

    def send_to_slot(self, result: Value, slot: int) -> None:
        """The same for a slot, which is reserved once the result's size is known."""
        self._result_slots[_written(result)] = slot

    def allocate(self, value: Value, sources: Sequence[str]) -> Expr:
        """The address to write a value to."""
        if value not in self.buffers:
            self.buffers[value] = self._new_buffer(value, sources)
        return self.buffers[value].address

    def _new_buffer(self, value: Value, sources: Sequence[str]) -> Buffer:
        size = value.type.bytes
        if isinstance(size, int) and size > LIMIT:
            raise UnsupportedError(
                f"{sources[-1]}: a tensor of type {value.type} cannot fit in memory"
            )
        if isinstance(size, int) and value not in self._result_slots:
            return self.take_bytes(size)
        if high(size) >> 63:  # The true size could wrap, so it is first worked out roughly.
            rough: Expr = const(1, FLOAT64)
            for extent in value.shape:
                rough = rough * extent
            message = "the result is too large to fit in memory"
            self._code.fail_unless(rough <= LIMIT, sources, message)
        if value in self._result_slots:
            return Buffer(self._code.reserve(self._result_slots[value], size, sources))
        slot = self.take_slot()
        return Buffer(self._code.reserve(slot, size, sources), slot=slot)

    def address(self, value: Value, layout: Layout | None = None) -> Expr:
        """Where to read a value. A constant is stored in whichever layout is asked for."""
        if value.data is None:
            return self.buffers[value].address
        offset = self._weights.place(value, layout or value.type.layout)
        return self._code.word(Context.WEIGHTS) + offset


def _written(result: Value) -> Value:
    return result.node.inputs[0] if result.node and result.node.op is ALIAS else result
