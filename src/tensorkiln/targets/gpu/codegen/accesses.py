"""Answers questions about what a statement holds, reads and writes."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from tensorkiln.ir.expr import loads_in
from tensorkiln.ir.loops import (
    Allocate,
    For,
    LoopKind,
    Scope,
    Statement,
    Store,
    statements_in,
    terms_in,
)
from tensorkiln.ir.tensor import Tensor


class Touched(NamedTuple):
    read: frozenset[Tensor] = frozenset()
    written: frozenset[Tensor] = frozenset()

    @classmethod
    def by(cls, statement: Statement, ignored: Set[Tensor] = frozenset()) -> Touched:
        parts = list(statements_in(statement))
        read = {load.tensor for load in loads_in(x for part in parts for x in terms_in(part))}
        written = {part.tensor for part in parts if isinstance(part, Store)}
        return cls(frozenset(read - ignored), frozenset(written - ignored))

    def __or__(self, other: Touched) -> Touched:
        return Touched(self.read | other.read, self.written | other.written)

    def conflicts(self, later: Touched) -> bool:
        return bool(self.written & later.read or (self.read | self.written) & later.written)


def has_loop(statement: Statement, *kinds: LoopKind) -> bool:
    return any(isinstance(each, For) and each.kind in kinds for each in statements_in(statement))


def allocated_in(statement: Statement, *scopes: Scope) -> set[Tensor]:
    allocations = (each for each in statements_in(statement) if isinstance(each, Allocate))
    return {each.tensor for each in allocations if each.scope in scopes}
