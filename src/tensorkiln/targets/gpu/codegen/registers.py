"""Gives each thread its own part of a `spread` buffer, once it is proven to touch no other.

Some digits of an element's offset say which thread has it, and the rest are its place there.
Threads that no digit tells apart each compute and keep a copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import Facts
from tensorkiln.ir.expr import Call, Expr, Load, NonNegative
from tensorkiln.ir.index import Index, ceil_div, high, terms_of, variable
from tensorkiln.ir.loops import Allocate, For, LoopKind, Statement, map_children
from tensorkiln.ir.node import Rewriter, Substitution, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen.warps import WarpCall
from tensorkiln.targets.gpu.vocabulary import SPREAD, THREADS


class _Around(NamedTuple):
    """Holds the thread loops around an access, and what the branches around it have tested."""

    threads: Mapping[LoopKind, For]
    facts: Facts = ()


_Place: TypeAlias = Callable[[Index, _Around, bool], Index]
"""Moves an offset, given whether it is written."""


class _Digit(NamedTuple):
    kind: LoopKind
    value: Index
    """In terms of the thread's position along `kind`."""
    stride: int

    @property
    def span(self) -> int:
        return self.stride * (high(self.value) + 1)


def unspread(statement: Statement, threads: Sequence[int]) -> Statement:
    """Makes each `spread` buffer local to its threads. The indices must be flat already."""
    statement = map_children(statement, lambda child: unspread(child, threads))
    if not isinstance(statement, Allocate) or statement.scope is not SPREAD:
        return statement
    whole = statement.tensor
    positions = {kind: variable(kind.name, n) for kind, n in zip(THREADS, threads, strict=True)}
    found: dict[LoopKind, list[_Digit]] = {}

    def observe(offset: Index, around: _Around, is_written: bool) -> Index:
        for kind, loop in around.threads.items():
            found[kind] = found.get(kind) or [
                _Digit(kind, substitute(atom, {loop.var: positions[kind]}), stride)
                for atom, stride in terms_of(offset)[0].items()
                if atom.variables == {loop.var} and stride > 0
            ]
        return offset

    _moved(statement.body, whole, whole, observe, _Around({}))
    digits = sorted((x for each in found.values() for x in each), key=lambda x: -x.stride)

    def is_own(offset: Index, digit: _Digit, around: _Around) -> bool:
        if digit.kind not in around.threads:
            return False
        thread = around.threads[digit.kind].var
        own = substitute(digit.value, {positions[digit.kind]: thread.value})
        excess = offset // digit.stride % (digit.span // digit.stride) - own
        # A result with one row names no thread, and is read by only those that have that row.
        each = (Substitution({thread: number}) for number in range(thread.high + 1))
        reaching = (at for at in each if all(high(at(fact)) >= 0 for fact in around.facts))
        return excess == 0 or all(at(excess) == 0 for at in reaching)

    def private(offset: Index, around: _Around, is_written: bool) -> Index:
        for digit in digits:
            if not is_own(offset, digit, around):
                raise _shared(whole)
            offset = offset // digit.span * digit.stride + offset % digit.stride
        for kind, loop in around.threads.items() if is_written else ():
            count = positions[kind].high + 1
            told_apart = math.prod(high(x.value) + 1 for x in found[kind])
            if loop.var in variables_of(offset) or (told_apart < count and loop.extent != count):
                raise _shared(whole)
        return offset

    size = whole.shape[0]
    for digit in digits:
        size = ceil_div(size, digit.span) * digit.stride
    own = Tensor(whole.name, (size,), whole.dtype)
    body = _moved(statement.body, whole, own, private, _Around({}))
    return Allocate(own, loops.Storage.whole(own), loops.LOCAL, body)


def _shared(tensor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{tensor.name} is spread over registers, but its stage and its readers do not give each "
        "element to the same thread: tile them alike, or make it shared"
    )


def _facts_in(condition: Expr) -> Facts:
    if isinstance(condition, Call) and condition.op == "and":
        return tuple(fact for side in condition.operands for fact in _facts_in(side))
    return condition.operands if isinstance(condition, NonNegative) else ()


def _moved(
    statement: Statement, old: Tensor, new: Tensor, place: _Place, around: _Around
) -> Statement:
    if isinstance(statement, For) and statement.kind in THREADS:
        around = around._replace(threads={**around.threads, statement.kind: statement})
    if isinstance(statement, loops.If):
        taken = around._replace(facts=around.facts + _facts_in(statement.condition))
        body = _moved(statement.body, old, new, place, taken)
        return replace(
            statement, body=body, otherwise=_moved(statement.otherwise, old, new, place, around)
        )
    if loops.children(statement):
        return map_children(statement, lambda child: _moved(child, old, new, place, around))

    def rule(term: Any) -> Any:
        is_ours = isinstance(term, Load) and term.tensor is old
        is_written = isinstance(statement, WarpCall) and term in statement.results
        return new[place(term.operands[0], around, is_written)] if is_ours else term

    moved = loops.map_terms(statement, Rewriter(rule))
    if isinstance(moved, loops.Store) and moved.tensor is old:
        return replace(moved, tensor=new, indices=(place(moved.indices[0], around, True),))
    return moved
