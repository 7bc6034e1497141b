"""Puts a barrier wherever a block's threads may touch what others have touched.

Barriers go only between thread loops, where every thread of the block reaches them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorkiln.ir import loops
from tensorkiln.ir.expr import loads_in
from tensorkiln.ir.loops import Allocate, For, Statement, statements_in, terms_in
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen.launches import has_loop
from tensorkiln.targets.gpu.vocabulary import BLOCK, SPREAD, THREADS

BARRIER = loops.Invoke("TK_BARRIER", ())


class _Touched(NamedTuple):
    read: frozenset[Tensor] = frozenset()
    written: frozenset[Tensor] = frozenset()

    def __or__(self, other: _Touched) -> _Touched:
        return _Touched(self.read | other.read, self.written | other.written)

    def conflicts(self, later: _Touched) -> bool:
        return bool(self.written & later.read or (self.read | self.written) & later.written)


def with_barriers(body: Statement) -> Statement:
    if not has_loop(body, *THREADS):
        return body
    allocations = (each for each in statements_in(body) if isinstance(each, Allocate))
    private = {each.tensor for each in allocations if each.scope in (loops.LOCAL, SPREAD)}

    def touched(statement: Statement) -> _Touched:
        parts = list(statements_in(statement))
        read = {load.tensor for load in loads_in(x for part in parts for x in terms_in(part))}
        written = {part.tensor for part in parts if isinstance(part, loops.Store)}
        return _Touched(frozenset(read - private), frozenset(written - private))

    def is_one_step(statement: Statement) -> bool:
        """Says whether a statement needs no barrier inside it.

        A stage's own loops give each element to the same thread every time.
        """
        if isinstance(statement, For) and statement.kind not in (BLOCK, *THREADS):
            return is_one_step(statement.body) and frozenset.isdisjoint(*touched(statement))
        if isinstance(statement, For):
            return statement.kind is not BLOCK
        return not has_loop(statement, *THREADS)

    def place(statement: Statement, before: _Touched) -> tuple[Statement, _Touched]:
        """Adds barriers to a statement, and returns it with what is touched after the last one.

        `before` is what has been touched since the last barrier in front of it.
        """
        if is_one_step(statement):
            own = touched(statement)
            if before.conflicts(own):
                return loops.Block((BARRIER, statement)), own
            return statement, before | own
        match statement:
            case loops.Block():
                placed = []
                for child in statement.body:
                    child, before = place(child, before)
                    placed.append(child)
                return loops.Block(tuple(placed)), before
            case loops.If():
                taken, first = place_skippable(statement.body, before)
                other, second = place_skippable(statement.otherwise, before)
                return loops.If(statement.condition, taken, other), first | second
            case For():
                repeats = statement.kind is not BLOCK and statement.var.high > 0
                around = before | touched(statement) if repeats else before
                inside, after = place(statement.body, around)
                if not isinstance(statement.extent, int) and _has_barrier(inside):
                    inside, after = _closed(place(statement.body, before)[0])
                return replace(statement, body=inside), before | after
        assert isinstance(statement, Allocate)
        inside, after = place(statement.body, before)
        return replace(statement, body=inside), after

    def place_skippable(statement: Statement, before: _Touched) -> tuple[Statement, _Touched]:
        placed, after = place(statement, before)
        return _closed(placed) if _has_barrier(placed) else (placed, after)

    return place(body, _Touched())[0]


def _has_barrier(statement: Statement) -> bool:
    return any(each is BARRIER for each in statements_in(statement))


def _closed(body: Statement) -> tuple[Statement, _Touched]:
    """Adds a closing barrier to a body that has a barrier and that a block may skip.

    Otherwise a branch that only some threads take can end where the skip does, and PoCL 3.1 then
    sends every thread the way that the first one went.
    """
    return loops.Block((body, BARRIER)), _Touched()
