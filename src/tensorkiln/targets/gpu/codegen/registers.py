"""Gives each thread its own part of a `spread` buffer, once it is proven to touch no other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.expr import Load
from tensorkiln.ir.index import Index, Var, stride_of
from tensorkiln.ir.loops import Allocate, For, LoopKind, Statement, map_children
from tensorkiln.ir.node import Rewriter
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.vocabulary import SPREAD, THREADS

_Threads: TypeAlias = Mapping[LoopKind, Var]


def unspread(statement: Statement, threads: Sequence[int]) -> Statement:
    """Makes each `spread` buffer local to its threads. The indices must be flat already."""
    statement = map_children(statement, lambda child: unspread(child, threads))
    if not isinstance(statement, Allocate) or statement.scope is not SPREAD:
        return statement
    whole = statement.tensor
    counts = {kind: count for kind, count in zip(THREADS, threads, strict=True) if count > 1}
    strides: dict[LoopKind, int] = {}

    def observe(offset: Index, inside: _Threads) -> Index:
        for kind in counts.keys() & inside.keys():
            stride = stride_of(offset, inside[kind])
            if isinstance(stride, int) and stride > 0:
                strides.setdefault(kind, stride)
        return offset

    def private(offset: Index, inside: _Threads | None) -> Index:
        """Drops the digits that are the thread's position. None is for the size."""
        for kind in sorted(strides, key=lambda kind: -strides[kind]):
            stride, count = strides[kind], counts[kind]
            owner = inside[kind].value if inside and kind in inside else None
            if offset // stride % count != (0 if inside is None else owner):
                raise _shared(whole)
            offset = offset // (stride * count) * stride + offset % stride
        return offset

    _moved(statement.body, whole, whole, observe, {})
    if strides.keys() != counts.keys():
        raise _shared(whole)
    own = Tensor(whole.name, (private(whole.shape[0], None),), whole.dtype)
    body = _moved(statement.body, whole, own, private, {})
    return Allocate(own, loops.Storage.whole(own), loops.LOCAL, body)


def _shared(tensor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{tensor.name} is spread over registers, but its stage and its readers do not give each "
        "element to the same thread: tile them alike, or make it shared"
    )


def _moved(
    statement: Statement,
    old: Tensor,
    new: Tensor,
    place: Callable[[Index, _Threads], Index],
    inside: _Threads,
) -> Statement:
    if isinstance(statement, For) and statement.kind in THREADS:
        inside = {**inside, statement.kind: statement.var}

    def rule(term: Any) -> Any:
        is_ours = isinstance(term, Load) and term.tensor is old
        return new[place(term.operands[0], inside)] if is_ours else term

    if not isinstance(statement, loops.Store | loops.Let):
        return map_children(statement, lambda child: _moved(child, old, new, place, inside))
    statement = loops.map_terms(statement, Rewriter(rule))
    if isinstance(statement, loops.Store) and statement.tensor is old:
        return replace(statement, tensor=new, indices=(place(statement.indices[0], inside),))
    return statement
