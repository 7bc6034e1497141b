"""Lets a long kernel be stopped, by having it poll after each stretch of work.

Work is counted in elements stored. A loop that can never do a stretch of it is left as it is, and
the loop around it is charged its bound. The others count down a register. Nothing polls while a
register tile is live, as a call would spill it, and LLVM then moves the counting out of the loop.
"""

from __future__ import annotations

from tensorkiln.codegen.llvm import support
from tensorkiln.codegen.llvm.terms import CONTEXT, word
from tensorkiln.codegen.llvm.writer import Register, Writer, literal
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.loops import Allocate, For, Statement

STRETCH = 1 << 20
"""About 20 microseconds of a product, and 50 milliseconds of the slowest scalar functions."""


class WorkBounds:
    """Answers how much work the statements of one kernel can do."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, bool]] = {}

    def is_long(self, loop: For | loops.While) -> bool:
        """Says whether a loop counts its own work."""
        if isinstance(loop, loops.While):
            return True
        work, has_long = self._measure(loop.body)
        is_rolled = loop.kind is loops.SERIAL or loop.kind is loops.PARALLEL
        return is_rolled and _most_trips(loop) > 1 and (has_long or _total(loop, work) >= STRETCH)

    def per_trip(self, loop: For | loops.While) -> int:
        """Returns the work of one iteration, but for the long loops in it."""
        return min(max(self._measure(loop.body)[0], 1), STRETCH)

    def has_long_loop(self, statement: Statement) -> bool:
        return self._measure(statement)[1]

    def _measure(self, statement: Statement) -> tuple[int, bool]:
        if id(statement) not in self._known:  # Hashing a statement would walk all of it.
            self._known[id(statement)] = self._measured(statement)
        return self._known[id(statement)]

    def _measured(self, statement: Statement) -> tuple[int, bool]:
        match statement:
            case For() | loops.While() if self.is_long(statement):
                return 0, True
            case For():
                work, has_long = self._measure(statement.body)
                return _total(statement, work), has_long
            case Allocate():
                return self._measure(statement.body)
            case loops.If(_, body, otherwise):
                first, second = self._measure(body), self._measure(otherwise)
                return max(first[0], second[0]), first[1] or second[1]
            case loops.Block(body):
                parts = [self._measure(child) for child in body]
                return sum(work for work, _ in parts), any(has_long for _, has_long in parts)
        return int(isinstance(statement, loops.Store)), False


def _most_trips(loop: For) -> int:
    return min(ceiling(loop.extent), loop.var.high + 1)


def _total(loop: For, work: int) -> int:
    return max(_most_trips(loop), 0) * work


class Countdown:
    """Tracks the work that one function may still do before it polls."""

    def __init__(self, writer: Writer) -> None:
        self._w = writer
        self._left: Register | None = None

    def charge(self, work: Register, *, may_poll: bool) -> None:
        w = self._w
        if self._left is None:
            self._left = w.stack("i64", 8, initial=word(STRETCH))
        left = w.binary("sub", w.value("i64", 0, f"load i64, {self._left}"), work)
        w.do(f"store {left}, {self._left}")
        if may_poll:
            poll, after = w.fresh("poll"), w.fresh("polled")
            w.fork(self._rarely(w.compare("icmp slt", left, word(0))), poll, after)
            w.start(poll)
            w.do(f"store {word(STRETCH)}, {self._left}")
            self.return_if_stopped(support.POLL)
            w.jump(after)
            w.start(after)

    def return_if_stopped(self, asking: str = support.STOPPED) -> None:
        """Emits a return that is taken if the run has been stopped.

        What follows a stage that was abandoned could take its garbage for indices.
        """
        w = self._w
        leave, after = w.fresh("stopped"), w.fresh("running")
        w.fork(w.compare("icmp ne", w.call("i64", asking, CONTEXT), word(0)), leave, after)
        w.start(leave)
        w.do("ret void")
        w.start(after)

    def _rarely(self, condition: Register) -> Register:
        return self._w.intrinsic("expect", condition, literal("i1", 0))
