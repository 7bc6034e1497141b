"""Writes a region's calls to one of NVIDIA's libraries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Register, literal
from tensorkiln.offload.calls import CallProgram
from tensorkiln.offload.interface import Code, Region, Tensor

NO_MEMORY, NO_KERNEL = -1, -2
"""Statuses of our own. The libraries' are positive."""

Operand: TypeAlias = Register | int
"""A number is a C `int` or enumerator."""


class NvidiaProgram(CallProgram):
    """Writes `build`, which makes a region's descriptors, and then `compute`, which enqueues it.

    A model's regions share a handle in each CUDA context, and both functions run under one lock.
    """

    def __init__(self, region: Region, cpu: Cpu, prefix: str) -> None:
        """Starts `build`. The names of the library's functions start with `prefix`."""
        super().__init__(cpu)
        self._prefix, self._tensors = prefix, region.inputs + region.outputs
        self._share = self.owned("let_go")
        self.helper("borrow", self.at(self._share))

    @property
    def handle(self) -> Register:
        return self.w.value("ptr", 0, f"load ptr, {self.load(self._share)}")

    @property
    def workspace(self) -> Register:
        return self.tensor(len(self._tensors))

    @property
    def stream(self) -> Register:
        return self.tensor(len(self._tensors) + 1)

    def address(self, tensor: Tensor) -> Register:
        return self.tensor(self._tensors.index(tensor))

    def call(self, function: str, *operands: Operand) -> None:
        arguments = (literal("i32", x) if isinstance(x, int) else x for x in operands)
        self.check(self.w.call("i32", self._prefix + function, *arguments))

    def word_for(self, destroy: str) -> int:
        """Reserves a word for an object that this function of the library destroys."""
        name = self._prefix + destroy
        self._module.declarations[name] = f"declare i32 @{name}(ptr)"
        return self.owned(name)

    def array(self, element: str, values: Sequence[Register | float]) -> Register:
        """Puts values on the stack, and returns their address."""
        start = self.w.stack(f"[{len(values)} x {element}]", 8)
        for number, value in enumerate(values):
            item = value if isinstance(value, Register) else literal(element, value)
            self.w.do(f"store {item}, {self.w.offset(start, element, literal('i64', number))}")
        return start

    def code(
        self,
        workspace_bytes: int,
        errors: Mapping[int, str],
        fixed: Sequence[str] = (),
        **constants: object,
    ) -> Code:
        """Returns the code, once both functions are written. `text` takes the last arguments."""
        sources = ["nvidia/program.ll", *fixed]
        text = self.text(sources, PREFIX=self._prefix, NO_MEMORY=NO_MEMORY, **constants)
        own = {NO_MEMORY: "there is no memory", NO_KERNEL: "it has no kernel for this layer"}
        return Code(
            "run",
            "prepare",
            "release",
            llvm_ir=text,
            errors={**own, **errors},
            workspace_bytes=workspace_bytes,
        )
