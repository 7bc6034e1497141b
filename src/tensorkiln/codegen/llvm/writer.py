"""Writes LLVM IR as text, which is many times quicker than building `llvmlite.ir` objects.

No text from a model ever reaches it: every name is made here.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import BOOL, DType, Scalar

_FLOAT_TYPES = {"float32": "float", "float64": "double"}


class Register(NamedTuple):
    element: str
    name: str
    lanes: int = 0
    """Zero for a scalar."""

    @property
    def type(self) -> str:
        return vector_of(self.element, self.lanes)

    def __str__(self) -> str:
        element, name, lanes = self
        return f"<{lanes} x {element}> {name}" if lanes else f"{element} {name}"


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def register_type(dtype: DType) -> str:
    return "i1" if dtype is BOOL else memory_type(dtype)


@cache
def memory_type(dtype: DType) -> str:
    return _FLOAT_TYPES.get(dtype.name) or f"i{8 * dtype.size}"


def literal(element: str, number: Scalar, lanes: int = 0) -> Register:
    if element in _FLOAT_TYPES.values():
        text = "0x" + struct.pack(">d", number).hex()
    else:
        text = str(int(number))
    return Register(element, f"splat ({element} {text})" if lanes else text, lanes)


def literals(element: str, numbers: Sequence[int]) -> Register:
    return Register(element, f"<{', '.join(f'{element} {n}' for n in numbers)}>", len(numbers))


def mangled(value: Register) -> str:
    """Spells a value's type as it appears in the name of an intrinsic."""
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return f"v{value.lanes}{element}" if value.lanes else element


class Module:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []

    def text(self) -> str:
        # Without this hint LLVM splits a `vpdpwssd` in two, to shorten a chain that a tile hides.
        hints = ["fast-dpwssd"] if self.cpu.architecture == "x86_64" else []
        features = ",".join(f"+{feature}" for feature in (*self.cpu.features, *hints))
        attributes = (
            f'nounwind "target-cpu"="{self.cpu.baseline}" "tune-cpu"="{self.cpu.name}" '
            f'"target-features"="{features}" "prefer-vector-width"="{8 * self.cpu.vector_bytes}"'
        )
        return "\n".join(
            [
                f'target triple = "{self.cpu.triple}"',
                *self.definitions,
                *self.declarations.values(),
                f"attributes #0 = {{ {attributes} }}\n",
            ]
        )


class Writer:
    """Writes the body of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.block = "entry"
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._reusable: dict[tuple[object, ...], Register] = {}
        """The splats and addresses of this block, of which an unrolled tile repeats many."""

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, element: str, lanes: int, instruction: str) -> Register:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return Register(element, f"%v{self._count}", lanes)

    def binary(self, instruction: str, a: Register, b: Register) -> Register:
        return self.value(a.element, a.lanes, f"{instruction} {a}, {b.name}")

    def compare(self, instruction: str, a: Register, b: Register) -> Register:
        return self.value("i1", a.lanes, f"{instruction} {a}, {b.name}")

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return self.value(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, a: Register, element: str) -> Register:
        return self.value(element, a.lanes, f"{instruction} {a} to {vector_of(element, a.lanes)}")

    def splat(self, a: Register, lanes: int) -> Register:
        if a.lanes == lanes:
            return a
        if not a.name.startswith("%"):
            return Register(a.element, f"splat ({a})", lanes)
        if (key := (a, lanes)) not in self._reusable:
            first = self.value(a.element, 1, f"insertelement <1 x {a.element}> poison, {a}, i32 0")
            spread = f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer"
            self._reusable[key] = self.value(a.element, lanes, spread)
        return self._reusable[key]

    def shuffle(self, a: Register, positions: Sequence[int], b: Register | None = None) -> Register:
        other, mask = b or f"{a.type} poison", literals("i32", positions)
        return self.value(a.element, len(positions), f"shufflevector {a}, {other}, {mask}")

    def lane(self, a: Register, position: Register) -> Register:
        return self.value(a.element, 0, f"extractelement {a}, {position}") if a.lanes else a

    def offset(self, pointer: Register, element: str, index: Register) -> Register:
        if (key := (pointer, element, index)) not in self._reusable:
            address = f"getelementptr {element}, {pointer}, {index}"
            self._reusable[key] = self.value("ptr", pointer.lanes or index.lanes, address)
        return self._reusable[key]

    def stack(self, type: str, alignment: int, initial: Register | None = None) -> Register:
        name = self.fresh("%s")
        self._entry.append(f"  {name} = alloca {type}, align {alignment}")
        if initial:
            self._entry.append(f"  store {initial}, ptr {name}")
        return Register("ptr", name)

    def call(self, result: str, function: str, *arguments: Register, lanes: int = 0) -> Register:
        """Emits a call, and declares the function."""
        returned = vector_of(result, lanes)
        if function not in self.module.declarations:
            types = ", ".join(argument.type for argument in arguments)
            self.module.declarations[function] = f"declare {returned} @{function}({types})"
        instruction = f"call {returned} @{function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.value(result, lanes, instruction)
        self.do(instruction)
        return Register("void", "")

    def intrinsic(self, name: str, *arguments: Register) -> Register:
        """Calls an intrinsic that is overloaded on, and returns, the type of its first argument."""
        first = arguments[0]
        return self.call(
            first.element, f"llvm.{name}.{mangled(first)}", *arguments, lanes=first.lanes
        )

    def start(self, block: str) -> None:
        self.block, self._reusable = block, {}
        self._lines.append(f"{block}:")

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def fork(self, condition: Register, if_true: str, if_false: str) -> None:
        self.do(f"br {condition}, label %{if_true}, label %{if_false}")

    def placeholder(self) -> int:
        """Keeps a line for `fill`: a loop's phi names a block that is not yet written."""
        self._lines.append("")
        return len(self._lines) - 1

    def fill(self, line: int, instruction: str) -> None:
        self._lines[line] = f"  {instruction}"

    def define(self, header: str) -> None:
        body = "\n".join(["entry:", *self._entry, *self._lines])
        self.module.definitions.append(f"define {header} #0 {{\n{body}\n}}\n")
