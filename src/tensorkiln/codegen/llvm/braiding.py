"""Finds unrolled stores whose long chains of arithmetic are better emitted side by side.

Each step of an activation waits for the one before, and a core looks ahead by only two or three
such chains. LLVM does not interleave them by itself. Steps that take turns hide some of each
other's latency, and share each constant that no register is free to keep.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from tensorkiln.ir import loops
from tensorkiln.ir.expr import Call, Expr, Load
from tensorkiln.ir.index import Index, Var
from tensorkiln.ir.loops import For, Store
from tensorkiln.ir.node import Substitution, substitute, walk

STRANDS = 4
"""With more, their intermediate values no longer fit in 16 registers."""
_LONG_CHAIN = 12


class Braid(NamedTuple):
    """Holds some copies of one vectorised store, which have the same count of lanes."""

    vector: For
    extent: Index
    store: Store
    places: Sequence[Substitution]
    """For each copy, the values of the unrolled loops."""

    def steps(self) -> Iterator[Expr]:
        """Yields the operations of all the copies, in turns, each after its operands."""
        chains = (_depths(place(self.store.value)) for place in self.places)
        return (step for turn in zip_longest(*chains) for step in turn if step is not None)


def braids_of(loop: For, unrolled: Mapping[Var, int]) -> list[Braid]:
    """Covers a nest of unrolled loops with braids, or gives none if it is not suited to them."""
    nest = [loop]
    while nest[-1].kind is loops.UNROLLED and isinstance(nest[-1].body, For):
        nest.append(nest[-1].body)
    *outer, vector = nest
    store = vector.body
    if not (outer and vector.kind is loops.VECTORISED and isinstance(store, Store)):
        return []
    if store.combine or vector.var.high == 0 or not _is_long_and_independent(store):
        return []
    copies = [dict(unrolled)]
    for each in outer:
        extents = [substitute(each.extent, copy) for copy in copies]
        counts = [min(x, each.var.high + 1) for x in extents if isinstance(x, int)]
        if len(counts) < len(copies):
            return []
        pairs = zip(copies, counts, strict=True)
        copies = [copy | {each.var: n} for copy, count in pairs for n in range(count)]
    braids = []
    for extent, run in groupby(map(Substitution, copies), lambda place: place(vector.extent)):
        places = list(run)
        size = math.ceil(len(places) / math.ceil(len(places) / STRANDS))
        starts = range(0, len(places), size)
        braids += [Braid(vector, extent, store, places[n : n + size]) for n in starts]
    return braids


def _is_long_and_independent(store: Store) -> bool:
    if max(_depths(store.value).values(), default=0) < _LONG_CHAIN:
        return False
    terms = walk((store.value, *store.indices))
    return not any(isinstance(term, Load) and term.tensor is store.tensor for term in terms)


def _depths(value: Expr) -> dict[Expr, int]:
    """Gives each operation, operands first, with the longest chain of operations that ends in it.

    It does not look inside a guard, whose sides may be evaluated only where they are taken.
    """
    found: dict[Expr, int] = {}

    def depth(term: Expr) -> int:
        if isinstance(term, Call) and term not in found:
            found[term] = 1 + max(map(depth, term.operands))
        return found.get(term, 0)

    depth(value)
    return found
