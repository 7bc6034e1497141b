"""Where the host program keeps intermediate tensors.

Those of fixed size share one planned arena. The others share the context's slots, which grow at
run time.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.codegen.memory_plan import Arena
from tensorkiln.ir.expr import Expr

ARENA_SLOT, WORKSPACE_SLOT = 0, 1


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
    def __init__(self) -> None:
        self.arena = Arena()
        self.slots = WORKSPACE_SLOT + 1
        self._free_slots: list[int] = []

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def take_slot(self) -> int:
        return self._free_slots.pop() if self._free_slots else self.new_slot()

    def release(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if buffer.holders == 0 and buffer.offset is not None:
            self.arena.release(buffer.offset)
        elif buffer.holders == 0 and buffer.slot is not None:
            self._free_slots.append(buffer.slot)
