"""Puts a barrier wherever a block's threads may touch what others have touched.

Barriers go only between thread loops, where every thread of the block reaches them.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.ir import loops
from tensorkiln.ir.loops import Allocate, For, Statement, statements_in
from tensorkiln.targets.gpu.codegen.accesses import Touched, allocated_in, has_loop
from tensorkiln.targets.gpu.codegen.pipelines import BARRIER, STAGED
from tensorkiln.targets.gpu.vocabulary import BLOCK, SPREAD, THREADS


def with_barriers(body: Statement, closes_branches: bool) -> Statement:
    if not has_loop(body, *THREADS):
        return body
    ignored = allocated_in(body, loops.LOCAL, SPREAD, STAGED)

    def touched(statement: Statement) -> Touched:
        return Touched.by(statement, ignored)

    def is_one_step(statement: Statement) -> bool:
        """Says whether a statement needs no barrier inside it.

        A stage's own loops give each element to the same thread every time.
        """
        if isinstance(statement, For) and statement.kind not in (BLOCK, *THREADS):
            return is_one_step(statement.body) and frozenset.isdisjoint(*touched(statement))
        if isinstance(statement, For):
            return statement.kind is not BLOCK
        return not has_loop(statement, *THREADS)

    def place(statement: Statement, before: Touched) -> tuple[Statement, Touched]:
        """Adds barriers to a statement, and returns it with what is touched after the last one.

        `before` is what has been touched since the last barrier in front of it.
        """
        if statement == BARRIER:
            return statement, Touched()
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
                if not isinstance(statement.extent, int) and needs_closing(inside):
                    inside, after = _closed(place(statement.body, before)[0])
                return replace(statement, body=inside), before | after
        assert isinstance(statement, Allocate)
        inside, after = place(statement.body, before)
        return replace(statement, body=inside), after

    def place_skippable(statement: Statement, before: Touched) -> tuple[Statement, Touched]:
        placed, after = place(statement, before)
        return _closed(placed) if needs_closing(placed) else (placed, after)

    def needs_closing(statement: Statement) -> bool:
        return closes_branches and BARRIER in statements_in(statement)

    return place(body, Touched())[0]


def _closed(body: Statement) -> tuple[Statement, Touched]:
    """Adds a closing barrier to a body that has a barrier and that a block may skip.

    Otherwise a branch that only some threads take can end where the skip does, and PoCL 3.1 then
    sends every thread the way that the first one went.
    """
    return loops.Block((body, BARRIER)), Touched()
