"""Writes the host program's copies of inputs and outputs that the caller may keep on either side.

Each of them has a home: the side on which the program uses it. The frame says where it really is.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.host_code import HostCode
from tensorkiln.assemble.host_memory import HostMemory, MemorySpace
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.expr import Expr, select
from tensorkiln.ops import host as ops
from tensorkiln.runtime.abi import Request, Residence


class CallerStaging:
    def __init__(
        self,
        code: HostCode,
        memory: HostMemory,
        plan: BufferPlan,
        graph: Graph,
        residences: Sequence[Expr],
    ) -> None:
        """Takes the frame's word of `Residence` for each input and then each output."""
        self._code, self._memory, self._plan = code, memory, plan
        self._residences = dict(zip(graph.inputs + graph.outputs, residences, strict=True))
        self._read_on_host = {plan.source_of(x) for n in graph.nodes for x in self._host_reads(n)}
        self._staged: dict[Value, Expr] = {}

    def _host_reads(self, node: Node) -> Sequence[Value]:
        if request := self._plan.requests.get(node):
            return () if request.is_on_device else node.inputs
        return node.inputs[:1] if node.op in (ops.BIND, ops.IF) else ()

    def home_of(self, value: Value) -> MemorySpace:
        """Gives the device, unless the host reads the input or writes the output."""
        writer = self._plan.source_of(value).node
        request = self._plan.requests.get(writer) if writer else None
        is_hosts = not request.is_on_device if request else value in self._read_on_host
        return self._memory.host if is_hosts else self._memory.device

    def address_at_home(self, value: Value, given: Expr) -> Expr:
        """Returns `given` if the tensor can be used there, and otherwise memory of the context."""
        code, is_away = self._code, self._is_away(value)
        slot = self._memory.new_slot(self.home_of(value))
        with code.when(is_away):
            code.reserve(slot, value.type.bytes, ())
        self._staged[value] = code.named("staged", select(is_away, code.slot(slot)[0], given))
        return self._staged[value]

    def bring_in(self, value: Value, given: Expr) -> None:
        with self._when_away(value):
            if self.home_of(value) is self._memory.host:
                self._code.request(Request.DOWNLOAD, self._staged[value], given, value.type.bytes)
            else:
                self._copy_for(value, Request.FEED, self._staged[value], given)
                self._memory.note_transfer(value, self._memory.device)

    def send_out(self, value: Value, given: Expr) -> None:
        with self._when_away(value):
            self._deliver(value, given, self._staged[value])

    def hand_over(self, value: Value, own_slot: int) -> tuple[Expr, int, int]:
        """Moves an output from the slot at its home to the other side, if it is wanted there.

        Returns its address, and then the slot on the host and the one on the device.
        """
        code, memory, home = self._code, self._memory, self.home_of(value)
        other = memory.new_slot(memory.device if home is memory.host else memory.host)
        at_home = memory.address(value, home)
        with self._when_away(value):
            self._deliver(value, code.reserve(other, value.type.bytes, ()), at_home)
        address = code.named("result", select(self._is_away(value), code.slot(other)[0], at_home))
        return (address, own_slot, other) if home is memory.host else (address, other, own_slot)

    def _deliver(self, value: Value, destination: Expr, source: Expr) -> None:
        if self.home_of(value) is self._memory.host:
            self._code.request(Request.UPLOAD, destination, source, value.type.bytes)
        else:
            self._copy_for(value, Request.DOWNLOAD, destination, source)
            self._memory.note_transfer(value, self._memory.host)

    def _copy_for(self, value: Value, across: Request, destination: Expr, source: Expr) -> None:
        residence = self._residences[value]
        for side, kind in ((Residence.HOST, across), (Residence.DEVICE_COPIED, Request.COPY)):
            with self._code.when(residence.equal(side.value)):
                self._code.request(kind, destination, source, value.type.bytes)

    def _is_away(self, value: Value) -> Expr:
        at_home = Residence.HOST if self.home_of(value) is self._memory.host else Residence.DEVICE
        return ~self._residences[value].equal(at_home.value)

    def _when_away(self, value: Value) -> AbstractContextManager[None]:
        return self._code.when(self._is_away(value))
