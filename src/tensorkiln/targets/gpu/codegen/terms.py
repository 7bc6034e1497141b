"""Prints indices and scalar expressions, each once and as a variable of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import InternalError
from tensorkiln.ir.expr import (
    Call,
    Choose,
    Const,
    Expr,
    Fail,
    Guard,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
)
from tensorkiln.ir.index import (
    LIMIT,
    Extremum,
    FloorDiv,
    Index,
    Mod,
    Product,
    Sum,
    SymInt,
    high,
    low,
    terms_of,
)
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import DETAIL_WORDS
from tensorkiln.targets.gpu.codegen import arithmetic
from tensorkiln.targets.gpu.codegen.arithmetic import literal, value_type


def _magnitude(index: Index) -> int:
    return max(-low(index), high(index))


def index_type(*indices: Index) -> str:
    """Returns `i32` unless the ranges need `i64`, which costs a GPU several instructions."""
    return "i32" if max(map(_magnitude, indices)) < (1 << 31) - 1 else "i64"


class GpuTerms:
    """Holds the lines of one function, and the values that they have named."""

    def __init__(self, check_number: Callable[[Fail], int]) -> None:
        self.lines: list[str] = []
        self.buffers: dict[Tensor, str] = {}
        self._check_number = check_number
        self._numbers = itertools.count()
        self._depth = 1
        self._known: dict[Any, str] = {}
        self._read: dict[Any, str] = {}
        """Those that depend on memory, and so last only until the next statement."""

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def fresh(self, hint: str = "v") -> str:
        return f"{hint}{next(self._numbers)}"

    def named(self, type: str, text: str) -> str:
        name = self.fresh()
        self.line(f"const {type} {name} = {text};")
        return name

    def bind(self, term: Any, text: str) -> None:
        (self._read if term.reads else self._known)[term] = text

    def forget_reads(self) -> None:
        self._read = {}

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        known, read = dict(self._known), self._read
        self._read = dict(read)
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._known, self._read = known, read

    def element(self, tensor: Tensor, offset: Index) -> str:
        return f"{self.buffers[tensor]}[{self(offset)}]"

    def __call__(self, term: Any) -> str:
        if isinstance(term, int):
            return f"{term}" if 0 <= term < 1 << 31 else self._wide(term)
        if isinstance(term, Const):
            return literal(term.value, term.dtype)
        if term not in (self._read if term.reads else self._known):
            self.bind(term, self._index(term) if isinstance(term, SymInt) else self._value(term))
        return (self._read if term.reads else self._known)[term]

    @staticmethod
    def _wide(number: int) -> str:
        return f"({number})" if abs(number) < 1 << 31 else literal(number, INT64)

    def _value(self, term: Expr) -> str:
        match term:
            case Load():
                text = self.element(term.tensor, term.operands[0])
            case Call():
                text = self._call(term)
            case IndexValue():
                text = self(term.operands[0])
            case NonNegative():
                text = f"{self(term.operands[0])} >= 0"
            case Guard():
                return self._guard(term)
            case Choose():
                position, text, *others = map(self, term.operands)
                for number, option in enumerate(others, 1):
                    text = f"{position} >= {number} ? {option} : {text}"
            case Fail():
                details = [*map(self, term.operands), *"0" * DETAIL_WORDS][:DETAIL_WORDS]
                check = f"first_check + {self._check_number(term)}"
                self.line(f"TK_FAIL({', '.join([check, *details])})")
                text = "0" if term.dtype.is_narrow else literal(0, term.dtype)
            case _:
                raise InternalError(f"{term} is not bound")
        return self.named(value_type(term.dtype), text)

    def _call(self, term: Call) -> str:
        operands, source = list(map(self, term.operands)), term.operands[0].dtype
        if term.op == "select":
            return "{} ? {} : {}".format(*operands)
        if term.op == "cast":
            return arithmetic.convert(operands[0], source, term.dtype)
        if term.op == "bitcast":
            return arithmetic.reinterpret(operands[0], source, term.dtype)
        return arithmetic.operation(term.op, source, *operands)

    def _guard(self, term: Guard) -> str:
        (condition, *sides), name = term.operands, self.fresh()
        test = self(condition)
        self.line(f"{value_type(term.dtype)} {name};")
        for head, side in zip((f"if ({test})", "else"), sides, strict=True):
            with self.braces(head):
                self.line(f"{name} = {self(side)};")
        return name

    def _index(self, index: SymInt) -> str:
        match index:
            case Sum():
                terms, constant = terms_of(index)
                reach = abs(constant) + sum(abs(f) * _magnitude(a) for a, f in terms.items())
                cast = "(i64)" * (index_type(reach) == "i64")
                parts = [
                    f"{cast}{self(atom)}" + f" * {self(factor)}" * (factor != 1)
                    for atom, factor in terms.items()
                ]
                text = " + ".join(parts + [self(constant)] * (constant != 0))
            case Product():
                cast = "(i64)" * (index_type(index) == "i64")
                text = cast + " * ".join(map(self, index.operands))
            case FloorDiv() | Mod():
                text = self._divide(index)
            case Extremum():
                text, *others = map(self, index.operands)
                for other in others:
                    order, type = "><"[index.sign < 0], index_type(*index.operands)
                    text = self.named(type, f"{text} {order} {other} ? {text} : {other}")
            case Indirect():
                value, least, most = self(index.operands[0]), self(-LIMIT), self(LIMIT)
                text = f"{value} < {least} ? {least} : {value} > {most} ? {most} : {value}"
            case _:
                raise InternalError(f"{index} is not bound")
        return self.named(index_type(index), text)

    def _divide(self, index: FloorDiv | Mod) -> str:
        (dividend, divisor), type = index.operands, index_type(*index.operands)
        a, b, unsigned = self(dividend), self(divisor), f"(u{type[1:]})"
        if low(divisor) < 1:
            b = self.named(type, f"{b} < 1 ? 1 : {b}")
        if low(dividend) >= 0:
            return f"{unsigned}{a} {'/' if isinstance(index, FloorDiv) else '%'} {unsigned}{b}"
        if isinstance(index, FloorDiv):
            return f"{a} < 0 ? ~(~{a} / {b}) : {a} / {b}"
        return f"{a} < 0 ? {b} - 1 - ~{a} % {b} : {a} % {b}"
