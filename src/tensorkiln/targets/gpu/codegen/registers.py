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
from tensorkiln.ir.expr import Load
from tensorkiln.ir.index import Index, ceil_div, high, terms_of, variable
from tensorkiln.ir.loops import Allocate, For, LoopKind, Statement, map_children
from tensorkiln.ir.node import Rewriter, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen.warps import WarpCall
from tensorkiln.targets.gpu.vocabulary import SPREAD, THREADS

_Threads: TypeAlias = Mapping[LoopKind, For]
_Place: TypeAlias = Callable[[Index, _Threads, bool], Index]
"""Moves an offset, given the thread loops around it and whether it is written."""


class _Digit(NamedTuple):
    kind: LoopKind
    value: Index
    """In terms of the thread's position along `kind`."""
    stride: int


def unspread(statement: Statement, threads: Sequence[int]) -> Statement:
    """Makes each `spread` buffer local to its threads. The indices must be flat already."""
    statement = map_children(statement, lambda child: unspread(child, threads))
    if not isinstance(statement, Allocate) or statement.scope is not SPREAD:
        return statement
    whole = statement.tensor
    positions = {kind: variable(kind.name, n) for kind, n in zip(THREADS, threads, strict=True)}
    found: dict[LoopKind, list[_Digit]] = {}

    def observe(offset: Index, inside: _Threads, is_written: bool) -> Index:
        for kind, loop in inside.items():
            found[kind] = found.get(kind) or [
                _Digit(kind, substitute(atom, {loop.var: positions[kind]}), stride)
                for atom, stride in terms_of(offset)[0].items()
                if atom.variables == {loop.var} and stride > 0
            ]
        return offset

    _moved(statement.body, whole, whole, observe, {})
    digits = sorted((x for each in found.values() for x in each), key=lambda x: -x.stride)

    def private(offset: Index, inside: _Threads, is_written: bool) -> Index:
        for kind, value, stride in digits:
            count = high(value) + 1
            if kind not in inside or offset // stride % count != substitute(
                value, {positions[kind]: inside[kind].var.value}
            ):
                raise _shared(whole)
            offset = offset // (stride * count) * stride + offset % stride
        for kind, loop in inside.items() if is_written else ():
            count = positions[kind].high + 1
            told_apart = math.prod(high(x.value) + 1 for x in found[kind])
            if loop.var in variables_of(offset) or (told_apart < count and loop.extent != count):
                raise _shared(whole)
        return offset

    size = whole.shape[0]
    for _, value, stride in digits:
        size = ceil_div(size, stride * (high(value) + 1)) * stride
    own = Tensor(whole.name, (size,), whole.dtype)
    body = _moved(statement.body, whole, own, private, {})
    return Allocate(own, loops.Storage.whole(own), loops.LOCAL, body)


def _shared(tensor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{tensor.name} is spread over registers, but its stage and its readers do not give each "
        "element to the same thread: tile them alike, or make it shared"
    )


def _moved(
    statement: Statement, old: Tensor, new: Tensor, place: _Place, inside: _Threads
) -> Statement:
    if isinstance(statement, For) and statement.kind in THREADS:
        inside = {**inside, statement.kind: statement}

    def rule(term: Any) -> Any:
        is_ours = isinstance(term, Load) and term.tensor is old
        is_written = isinstance(statement, WarpCall) and term in statement.results
        return new[place(term.operands[0], inside, is_written)] if is_ours else term

    if loops.children(statement):
        return map_children(statement, lambda child: _moved(child, old, new, place, inside))
    moved = loops.map_terms(statement, Rewriter(rule))
    if isinstance(moved, loops.Store) and moved.tensor is old:
        return replace(moved, tensor=new, indices=(place(moved.indices[0], inside, True),))
    return moved
