"""Writes a region's calls to oneDNN's C interface, as LLVM IR.

Which layouts oneDNN prefers, and so which reorders and how much memory a region needs, is known
only on the machine that runs it. `build` finds that out once, and `compute` executes the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Register, literal
from tensorkiln.offload.calls import NULL, CallProgram, table
from tensorkiln.offload.dnnl import api
from tensorkiln.runtime.abi import ALIGNMENT

_MOST_DIMENSIONS = 12

Argument: TypeAlias = Register | int | tuple[int, ...]
"""A number is a C `int` or enumerator, and a tuple is a `dnnl_dims_t`."""


@dataclass(eq=False)
class ReusedBuffer:
    """Stands for memory that tensors take turns in. It is as large as the largest."""

    size: int
    """The word that holds its size."""
    memories: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Execution:
    primitive: int
    arguments: int
    count: int


class DnnlProgram(CallProgram):
    """Writes a region's LLVM IR, with methods that add to its `build` function."""

    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu)
        self._arrays: dict[tuple[int, ...], Register] = {}
        self._buffers: list[ReusedBuffer] = []
        self._boundary: list[tuple[int, int]] = []
        self._once: list[_Execution] = []
        self._each_run: list[_Execution] = []
        self.engine = self.load(self.create("engine", "engine", api.CPU, literal("i64", 0)))
        self._stream = self.create("stream", "stream", self.engine, api.STREAM_IN_ORDER)
        self._scratchpad = self.new_buffer()

    def _operand(self, argument: Argument) -> Register:
        if isinstance(argument, Register):
            return argument
        if isinstance(argument, int):
            return literal("i32", argument)
        return self._arrays.setdefault(argument, Register("ptr", f"@dims{len(self._arrays)}"))

    def ask(self, result: str, function: str, *arguments: Argument) -> Register:
        return self.w.call(result, f"dnnl_{function}", *map(self._operand, arguments))

    def call(self, function: str, *arguments: Argument) -> None:
        self.check(self.ask("i32", function, *arguments))

    def create(self, kind: str, maker: str, *arguments: Argument) -> int:
        """Calls `dnnl_MAKER`, with `_create` added if it lacks that. The state owns the result."""
        word = self.owned(destroy := f"dnnl_{kind}_destroy")
        self._module.declarations[destroy] = f"declare void @{destroy}(ptr)"
        self.call(maker if "create" in maker else f"{maker}_create", self.at(word), *arguments)
        return word

    def new_buffer(self) -> ReusedBuffer:
        self._buffers.append(ReusedBuffer(self.reserve()))
        return self._buffers[-1]

    def memory_in(self, buffer: ReusedBuffer, descriptor: Register) -> int:
        size = self.ask("i64", "memory_desc_get_size", descriptor)
        larger = self.w.intrinsic("umax", size, self.load(buffer.size, "i64"))
        self.w.do(f"store {larger}, {self.at(buffer.size)}")
        buffer.memories.append(self.create("memory", "memory", descriptor, self.engine, NULL))
        return buffer.memories[-1]

    def memory_at(self, position: int, descriptor: Register) -> int:
        """Creates a memory over one of the region's inputs or outputs, and returns its word."""
        word = self.create("memory", "memory", descriptor, self.engine, self.tensor(position))
        self._boundary.append((word, position))
        return word

    def own_memory(self, descriptor: Register) -> int:
        allocate = Register("ptr", f"inttoptr (i64 {api.MEMORY_ALLOCATE} to ptr)")
        return self.create("memory", "memory", descriptor, self.engine, allocate)

    def wanted(self, description: Register, argument: Register | int) -> Register:
        """Returns the memory descriptor that a primitive has chosen for an argument."""
        query = "primitive_desc_query_md"
        return self.ask("ptr", query, description, api.QUERY_EXEC_ARG_MD, argument)

    def add_step(
        self,
        description: Register,
        arguments: Sequence[tuple[Register | int, Register]],
        once: bool = False,
    ) -> None:
        """Adds a primitive and each argument's memory, to run `once` or else in every run."""
        scratch = self.memory_in(self._scratchpad, self.wanted(description, api.ARG_SCRATCHPAD))
        arguments = [*arguments, (api.ARG_SCRATCHPAD, self.load(scratch))]
        first = self.reserve(2 * len(arguments))
        for number, (argument, memory) in enumerate(arguments):
            self.w.do(f"store {self._operand(argument)}, {self.at(first + 2 * number)}")
            self.w.do(f"store {memory}, {self.at(first + 2 * number + 1)}")
        step = _Execution(self.create("primitive", "primitive", description), first, len(arguments))
        (self._once if once else self._each_run).append(step)

    def finish(self) -> str:
        for buffer in self._buffers:
            self._allocate(buffer)
        self._end_function("build", self._once)
        for word, position in self._boundary:
            self.helper("bind", self.load(word), self.tensor(position))
        self._end_function("compute", self._each_run)

        for numbers, array in self._arrays.items():
            padded = numbers + (0,) * (_MOST_DIMENSIONS - len(numbers))
            self._module.definitions.append(table(array.name, "i64", [f"i64 {n}" for n in padded]))
        return self.text(["dnnl/program.ll"], OUT_OF_MEMORY=api.OUT_OF_MEMORY)

    def _allocate(self, buffer: ReusedBuffer) -> None:
        w, word = self.w, self.owned("free")
        last = w.binary("or", self.load(buffer.size, "i64"), literal("i64", ALIGNMENT - 1))
        size = w.binary("add", last, literal("i64", 1))
        address = w.call("ptr", "aligned_alloc", literal("i64", ALIGNMENT), size)
        w.do(f"store {address}, {self.at(word)}")
        failed = w.compare("icmp eq", address, NULL)
        self.check(w.select(failed, literal("i32", api.OUT_OF_MEMORY), literal("i32", 0)))
        for memory in buffer.memories:
            self.helper("bind", self.load(memory), address)

    def _end_function(self, name: str, steps: Sequence[_Execution]) -> None:
        stream = self.load(self._stream)
        for step in steps:
            count, arguments = literal("i32", step.count), self.at(step.arguments)
            self.helper("execute", self.load(step.primitive), stream, count, arguments)
        self.call("stream_wait", stream)
        self.end_function(name)
