"""Decides where the host program keeps tensors, and copies them to and from a device.

The host and the device each have a space. In each, tensors of fixed size share one planned arena,
and the others share slots of the context, which grow at run time. A value with a view takes no
memory, but keeps the buffer that it lies in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tensorkiln.assemble.buffers.verifier import Allotment, Mirror
from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.host_code import HostCode
from tensorkiln.assemble.weights import Weights
from tensorkiln.base.dtypes import FLOAT64, INT64
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm import support
from tensorkiln.codegen.memory_plan import Arenas
from tensorkiln.graph.growth import StateGrowth
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.expr import Expr, Local, const, from_index, local, nonnegative, select
from tensorkiln.ir.index import LIMIT, Index, high, maximum, replaced
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import Invoke, address_of
from tensorkiln.runtime.abi import Context, Request
from tensorkiln.runtime.manifest import Copy, Transfer
from tensorkiln.strategy.place import general_target
from tensorkiln.targets.kind import kind_of


@dataclass(eq=False)
class MemorySpace:
    name: str
    weights: Context
    workspace_slot: int = 0
    arena: Arenas = field(default_factory=Arenas)
    free_slots: list[int] = field(default_factory=list)

    def arena_address(self, number: int) -> Local:
        return local(f"{self.name}_arena{number}", INT64)


@dataclass(eq=False)
class Buffer:
    address: Expr
    space: MemorySpace
    offset: tuple[int, int] | None = None
    """Its arena and its place there, if it has one."""
    slot: int | None = None
    """Its slot, if that is to be reused after it."""
    holders: int = 0
    """How many values that are still needed live in it."""
    mirror: Buffer | None = None
    """The same data in the other space."""
    within: Buffer | None = None
    """The buffer that this is a stretch of. It counts as one of that buffer's holders."""


class HostMemory:
    """Gives each value of the host program a buffer, and copies it between host and device."""

    def __init__(self, code: HostCode, plan: BufferPlan, target: Target) -> None:
        alignment, buffer_bytes = kind_of(target).memory(target)
        self.weights = Weights(alignment)
        self.slots, self.device_slots = 0, code.device_slots
        self.buffers: dict[Value, Buffer] = {}
        self.transfers: list[Transfer] = []
        self.copies: list[Copy] = []
        self._code, self._plan = code, plan
        self._given_slots: dict[Value, int] = {}
        self.user: Node | Graph
        """The node whose code is being written, or the graph whose results are being handed on."""
        self.mirrors: dict[Buffer, Mirror] = {}
        self.host = MemorySpace("host", Context.WEIGHTS)
        arenas = Arenas(alignment, buffer_bytes)
        device = MemorySpace("device", Context.DEVICE_WEIGHTS, arena=arenas)
        self.device = device if target.has_device else self.host
        self.control_flow_space = self.device if general_target(target).has_device else self.host
        """Where branches and loops keep what they pass on."""
        self.spaces = list(dict.fromkeys((self.host, self.device)))
        for space in self.spaces:
            space.workspace_slot = self.new_slot(space)

    def new_slot(self, space: MemorySpace) -> int:
        if space is not self.host:
            self.device_slots.add(self.slots)
        self.slots += 1
        return self.slots - 1

    def take_slot(self, space: MemorySpace) -> int:
        return space.free_slots.pop() if space.free_slots else self.new_slot(space)

    def release_slot(self, slot: int) -> None:
        self._space_of(slot).free_slots.append(slot)

    def trim_slots(self) -> None:
        """Has the host's slots give back what runs no longer need, at the end of the program."""
        context = address_of(self._code.context)
        for slot in range(self.slots):
            if slot not in self.device_slots:
                self._code.add(Invoke(support.TRIM, (context, const(slot, INT64))))

    def _space_of(self, slot: int) -> MemorySpace:
        return self.device if slot in self.device_slots else self.host

    def take_bytes(self, size: int, space: MemorySpace) -> Buffer:
        number, offset = space.arena.take(size)
        return Buffer(space.arena_address(number) + offset, space, offset=(number, offset))

    def release(self, buffer: Buffer) -> None:
        """Drops one holder of a buffer, and discards the buffer if that was the last."""
        buffer.holders -= 1
        if buffer.holders == 0:
            self.discard(buffer)

    def discard(self, buffer: Buffer) -> None:
        if buffer.offset is not None:
            buffer.space.arena.release(*buffer.offset)
        elif buffer.slot is not None:
            self.release_slot(buffer.slot)
        if buffer.mirror:
            self.discard(buffer.mirror)
            buffer.mirror = None
        if buffer.within:
            self.release(buffer.within)

    def is_updated_in_place(self, carried: Value) -> bool:
        """Says whether a loop's body writes the next value of an input over that input."""
        return carried in self._plan.written_in_place

    def send_to_address(self, result: Value, address: Expr, space: MemorySpace) -> None:
        """Has a graph's result, which is yet to be computed, written there."""
        self.buffers[self._plan.source_of(result)] = Buffer(address, space)

    def send_to_slot(self, result: Value, slot: int) -> None:
        """Has a graph's result written to a slot, which is reserved once its size is known."""
        self._given_slots[self._plan.source_of(result)] = slot

    def expect_in_slot(self, carried: Value, slot: int) -> None:
        """Tells the verifier where a loop's body finds an input after the first iteration."""
        self._given_slots[carried] = slot

    def allocate(self, value: Value, sources: Sequence[str], space: MemorySpace) -> Expr:
        """Returns the address to write a value to.

        If it is a graph's result, `copy_back` it afterwards.
        """
        if view := self._plan.written_in_place.get(value):
            address = self.allocate(view.base, sources, space) + view.offset
            self.buffers[value] = _sub_buffer(self.buffers[view.base], address, space)
            return address
        if value not in self.buffers:
            slot = self._given_slots.get(value)
            self.buffers[value] = self._new_buffer(value, sources, space, slot)
        buffer = self.buffers[value]
        if buffer.space is space:
            return buffer.address
        buffer.mirror = buffer.mirror or self._new_buffer(value, sources, space)
        return self._use_mirror(value, buffer.mirror)

    def grow(self, value: Value, growth: StateGrowth, holder: Expr, sources: Sequence[str]) -> None:
        """Gives a state's output memory that starts with its input. `holder` is as in `abi.py`."""
        past, axis, size = growth.past, growth.axis, value.type.bytes
        self._check_size(value, sources)
        block, rows = growth.layout.block_of(axis), past.shape[axis]
        block_bytes = replace(past.type, shape=replaced(past.shape, axis, block)).bytes
        # Where every old row stays, the last block is as safe as the others, though it gains rows.
        kept = select(
            nonnegative(growth.kept - rows),
            from_index(past.type.bytes),
            from_index(maximum(growth.kept, 0) // block * block_bytes),
        )
        source, slot = self.buffers[past].address, self._given_slots[value]
        address = self._code.invoke(support.GROW, slot, holder, source, kept, past.type.bytes, size)
        self._code.fail_unless(
            ~address.equal(0), sources, "there is no memory for ", size, " bytes"
        )
        self.buffers[value] = Buffer(address, self.host)

    def locate(self, value: Value) -> None:
        """Finds a value that no kernel writes: its operands already hold all of it."""
        if view := self._plan.read_in_place.get(value):
            base = self.buffers[view.base]
            is_same = view.offset == 0 and value.type.bytes == view.base.type.bytes
            address = base.address + view.offset
            self.buffers[value] = base if is_same else _sub_buffer(base, address, base.space)
        else:
            owner = self.buffers[self._plan.location(value).base]
            self.allocate(value, (), (owner.mirror or owner).space)
            self.copy_back(value)

    def allotments(self) -> dict[Value, Allotment]:
        """Says what memory each buffer was given, for the verifier."""
        return {
            value: _allotment(value, buffer, self._given_slots.get(value, buffer.slot))
            for value, buffer in self.buffers.items()
        }

    def _use_mirror(self, value: Value, mirror: Buffer) -> Expr:
        new = Mirror(value, _allotment(value, mirror, mirror.slot), self.user, self.user)
        self.mirrors[mirror] = self.mirrors.get(mirror, new)._replace(last=self.user)
        return mirror.address

    def copy_back(self, value: Value) -> None:
        """Takes what has just been written to where it was wanted, if that is another space."""
        if mirror := self.buffers[value].mirror:
            self._transfer(value, self.buffers[value], mirror)

    def _new_buffer(
        self, value: Value, sources: Sequence[str], space: MemorySpace, slot: int | None = None
    ) -> Buffer:
        size = value.type.bytes
        if isinstance(size, int) and size > LIMIT:
            raise UnsupportedError(
                f"{sources[-1]}: a tensor of type {value.type} cannot fit in memory"
            )
        if isinstance(size, int) and slot is None:
            return self.take_bytes(size, space)
        self._check_size(value, sources)
        if slot is not None:
            return Buffer(self._code.reserve(slot, size, sources), self._space_of(slot))
        slot = self.take_slot(space)
        return Buffer(self._code.reserve(slot, size, sources), space, slot=slot)

    def _check_size(self, value: Value, sources: Sequence[str]) -> None:
        if (
            high(value.type.bytes) >> 63
        ):  # The true size could wrap, so it is first worked out roughly.
            rough: Expr = const(1, FLOAT64)
            for extent in value.shape:
                rough = rough * extent
            message = "the result is too large to fit in memory"
            self._code.fail_unless(rough <= LIMIT, sources, message)

    def address(self, value: Value, space: MemorySpace, layout: Layout | None = None) -> Expr:
        """Returns where to read a value. A constant is stored in whichever layout is asked for.

        The first reader in another space has it copied, so ask where that copy should happen.
        """
        if value.data is not None:
            return self.weight(self.weights.add(value, layout or value.type.layout), space)
        whole = buffer = self.buffers[value]
        if buffer.space is space:
            while whole.within and whole.space is space:
                whole = whole.within
            if whole.mirror and whole.space is not space:  # It is a part of that mirror.
                self._use_mirror(value, whole.mirror)
            return buffer.address
        if not buffer.mirror:
            buffer.mirror = self._new_buffer(value, [_title(value)], space)
            self._transfer(value, buffer.mirror, buffer)
        return self._use_mirror(value, buffer.mirror)

    def weight(self, offset: int, space: MemorySpace) -> Expr:
        return self._code.word(space.weights) + offset

    def copy(self, destination: Expr, source: Expr, size: Index) -> None:
        """Copies bytes within the space of branches and loops."""
        if self.control_flow_space is self.host:
            self._code.add(Invoke("memcpy", (destination, source, from_index(size))))
        else:
            self._code.request(Request.COPY, destination, source, size)

    def _transfer(self, value: Value, destination: Buffer, source: Buffer) -> None:
        kind = Request.DOWNLOAD if destination.space is self.host else Request.UPLOAD
        self._code.request(kind, destination.address, source.address, value.type.bytes)
        self.note_transfer(value, destination.space)

    def note_transfer(self, value: Value, destination: MemorySpace) -> None:
        self.transfers.append(Transfer(destination.name, str(value.type), _title(value)))


def _allotment(value: Value, buffer: Buffer, slot: int | None) -> Allotment:
    if buffer.offset and isinstance(size := value.type.bytes, int):
        number, start = buffer.offset
        return Allotment((buffer.space, number), start, start + size)
    return Allotment(buffer if slot is None else slot)


def _title(value: Value) -> str:
    return "".join(value.node.sources[-1:]) if value.node else value.name or "an operand"


def _sub_buffer(whole: Buffer, address: Expr, space: MemorySpace) -> Buffer:
    whole.holders += 1
    return Buffer(address, space, within=whole)
