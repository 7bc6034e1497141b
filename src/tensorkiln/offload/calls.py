"""Writes a region's calls to a C interface as LLVM IR, with a state that owns what they create."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from string import Template

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Module, Register, Writer, literal

NULL = Register("ptr", "null")
STATE, TENSORS = Register("ptr", "%state"), Register("ptr", "%tensors")


class CallProgram:
    """Writes functions of a state and the tensors, which return the first status that is not 0.

    The state is an array of words. An object that outlives a function is known by its word.
    """

    def __init__(self, cpu: Cpu) -> None:
        self._module = Module(cpu)
        self.w = Writer(self._module)
        self._words = 0
        self._owned: list[tuple[int, str]] = []

    def reserve(self, words: int = 1) -> int:
        self._words += words
        return self._words - words

    def owned(self, destroy: str) -> int:
        """Reserves a word for an object, which `release` destroys, the latest first."""
        self._owned.append((self.reserve(), destroy))
        return self._owned[-1][0]

    def at(self, word: int) -> Register:
        return self.w.offset(STATE, "ptr", literal("i64", word))

    def load(self, word: int, type: str = "ptr") -> Register:
        return self.w.value(type, 0, f"load {type}, {self.at(word)}")

    def tensor(self, position: int) -> Register:
        at = self.w.offset(TENSORS, "ptr", literal("i64", position))
        return self.w.value("ptr", 0, f"load ptr, {at}")

    def check(self, status: Register) -> None:
        with self.when(self.w.compare("icmp ne", status, literal("i32", 0))):
            self.w.do(f"ret {status}")
            self.w.start(self.w.fresh("unreachable"))

    def helper(self, name: str, *arguments: Register) -> None:
        """Calls a function that the fixed part of the program defines, and checks its status."""
        self.check(self.w.value("i32", 0, f"call i32 @{name}({', '.join(map(str, arguments))})"))

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, after = self.w.fresh("then"), self.w.fresh("join")
        self.w.fork(condition, then, after)
        self.w.start(then)
        yield
        self.w.jump(after)
        self.w.start(after)

    def end_function(self, name: str) -> None:
        """Gives what has been written a name, and starts the next function."""
        self.w.do("ret i32 0")
        # It is all calls, so optimising would only take time.
        self.w.define(f"internal i32 @{name}({STATE}, {TENSORS}) noinline optnone")
        self.w = Writer(self._module)

    def text(self, fixed: Sequence[str], **constants: object) -> str:
        """Joins the functions to fixed files of this package, whose `$NAME`s are the constants."""
        sources = (files(__package__).joinpath(name).read_text() for name in ("calls.ll", *fixed))
        head = Template("\n".join(sources)).substitute(
            constants, WORDS=self._words, OWNED=len(self._owned)
        )
        owned = [f"{{ i64, ptr }} {{ i64 {word}, ptr @{name} }}" for word, name in self._owned]
        lines = [line for line in head.splitlines() if line.startswith("declare ")]
        declarations = [
            text
            for name, text in self._module.declarations.items()
            if not any(f"@{name}(" in line for line in lines)
        ]
        owned_table = table("@owned", "{ i64, ptr }", owned)
        return "\n".join([head, owned_table, *self._module.definitions, *declarations])


def table(name: str, element: str, entries: Sequence[str]) -> str:
    return f"{name} = private constant [{len(entries)} x {element}] [{', '.join(entries)}]"
