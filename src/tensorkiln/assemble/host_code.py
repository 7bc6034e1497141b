"""Collects the statements of a host program, and the steps that can fail a run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.base.dtypes import INT64, DType
from tensorkiln.codegen.llvm import support
from tensorkiln.ir.expr import Expr, const, from_index, local
from tensorkiln.ir.index import Index, SymInt
from tensorkiln.ir.loops import (
    Block,
    If,
    Invoke,
    Let,
    Map,
    Return,
    Statement,
    Store,
    address_of,
    branch,
)
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import DETAIL_WORDS, DEVICE, Context, Request
from tensorkiln.runtime.manifest import Failure

REQUEST = local("request", INT64)
"""The address of the words in which a device is asked for something."""


class HostCode:
    def __init__(self) -> None:
        self.device_slots: set[int] = set()
        self.request_words = 0
        self.context = Tensor("context", (Context.SLOTS.value,), INT64)
        self.failures: list[Failure] = []
        self._numbers = itertools.count()
        self._statements: list[Statement] = []

    def add(self, *statements: Statement) -> None:
        self._statements += statements

    @contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects what is added meanwhile, for the caller to place."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.nested() as statements:
            yield
        self.add(If(condition, Block(tuple(statements))))

    def word(self, position: int) -> Expr:
        return self.context[int(position)]

    def named(self, hint: str, value: Expr) -> Expr:
        """Names a value as it is now, whatever happens to the memory that it was read from."""
        name = local(f"{hint}{next(self._numbers)}", value.dtype)
        self.add(Let(name, value))
        return name

    def mapped(self, hint: str, address: Expr, length: int, dtype: DType = INT64) -> Tensor:
        tensor = Tensor(f"{hint}{next(self._numbers)}", (length,), dtype)
        self.add(Map(tensor, address))
        return tensor

    def invoke(self, function: str, *arguments: Expr | Index) -> Expr:
        result = local(f"{function.removeprefix('tk_')}{next(self._numbers)}", INT64)
        words = (x if isinstance(x, Expr) else from_index(x) for x in arguments)
        self.add(Invoke(function, (address_of(self.context), *words), result))
        return result

    def return_unless_zero(self, status: Expr) -> None:
        self.add(If(~status.equal(0), Return(status)))

    def request(self, kind: Request, *operands: Expr | Index) -> None:
        words = [x if isinstance(x, Expr) else from_index(x) for x in (kind.value, *operands)]
        request, status = self.mapped("request", REQUEST, len(words)), Context.DEVICE_STATUS.value
        self.request_words = max(self.request_words, len(words))
        self.add(
            *(Store(request, (position,), word) for position, word in enumerate(words)),
            Store(self.context, (status,), const(-1, INT64)),
            Invoke(DEVICE, (address_of(self.context), REQUEST)),
        )
        self.return_unless_zero(self.word(status))

    def failure(self, sources: Sequence[str], message: Sequence[str | int]) -> int:
        """Adds a way to fail, and returns the status that reports it."""
        self.failures.append(Failure((*(f"{source}: " for source in sources[-1:]), *message)))
        return len(self.failures)

    def fail_unless(self, holds: Expr, sources: Sequence[str], *message: str | Index) -> None:
        pieces: list[str | int] = []
        report: list[Statement] = []
        for piece in message:
            if isinstance(piece, SymInt) and len(report) < DETAIL_WORDS:
                pieces.append(len(report))
                position = Context.DETAILS + len(report)
                report.append(Store(self.context, (position,), from_index(piece)))
            else:
                pieces.append(str(piece))
        report.append(Return(const(self.failure(sources, pieces), INT64)))
        self.add(branch(~holds, Block(tuple(report))))

    def reserve(self, slot: int, size: Index, sources: Sequence[str]) -> Expr:
        """Makes a slot hold `size` bytes, which may lose its data, and returns its address."""
        if slot in self.device_slots:
            words = self.slot(slot)
            with self.when(words[1] <= size):
                self.request(Request.RESERVE, slot, size)
            return self.named("reserved", words[0])
        address = self.invoke(support.RESERVE, slot, size)
        self.fail_unless(~address.equal(0), sources, "there is no memory for ", size, " bytes")
        return address

    def slot(self, slot: int) -> Tensor:
        """Returns the two words that hold a slot's address and capacity."""
        words = Context.SLOTS + 2 * slot
        return self.mapped("slot", address_of(self.context) + words * INT64.size, 2)

    def swap_slots(self, first: int, second: int) -> None:
        a, b = self.slot(first), self.slot(second)
        for position in range(2):
            held = self.named("held", a[position])
            self.add(Store(a, (position,), b[position]), Store(b, (position,), held))
