"""Tracks the iterations of a stage's loops: their extents, and the tails that splits leave."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tensorkiln.ir.bounds import Facts, ceiling, distribute, extreme, is_nonnegative
from tensorkiln.ir.expr import TRUE, Expr, nonnegative
from tensorkiln.ir.index import (
    Extremum,
    Index,
    SymInt,
    Var,
    ceil_div,
    high,
    linear,
    low,
    maximum,
    minimum,
    product,
    stride_of,
    terms_of,
    unravel,
    variable,
)
from tensorkiln.ir.node import Substitution, variables_of
from tensorkiln.schedule.regions import IndexBox
from tensorkiln.schedule.state import Nest, Split

_MOST_TAILS = 16


@dataclass(frozen=True)
class Domain:
    """Holds what is left to iterate over, part of the way down a stage's loops."""

    pending: dict[str, Var]
    """A stand-in for each loop not yet entered, with its extent before tails are cut."""
    position: tuple[Index, ...]
    """The value of each axis, the reduction axes last."""
    margins: tuple[Index, ...]
    """An iteration runs only if none of these is negative."""
    facts: Facts

    @classmethod
    def of(cls, nest: Nest, region: IndexBox, facts: Facts) -> Domain:
        roots = nest.spatial_roots + nest.reduce_roots
        sizes = region.extents + tuple(axis.extent for axis in nest.reduce_axes)
        extents = dict(zip(roots, sizes, strict=True))
        for relation in nest.relations:
            if isinstance(relation, Split):
                whole = extents[relation.parent]
                extents[relation.outer] = ceil_div(whole, relation.factor)
                most = relation.factor if relation.tail == "pad" else ceiling(whole)
                extents[relation.inner] = max(1, min(relation.factor, most))
            else:
                # An empty region may have negative extents, and two would make a positive one.
                parts = [extents[part] for part in relation.parts]
                counts = [maximum(part, 0) for part in parts] if nest.computed_at else parts
                extents[relation.fused] = product(counts)
        pending = {loop: variable(f"{loop}?", extents[loop]) for loop in nest.loops}
        values = {loop: var.value for loop, var in pending.items()}
        margins = []
        for relation in reversed(nest.relations):
            if isinstance(relation, Split):
                value = values[relation.outer] * relation.factor + values[relation.inner]
                values[relation.parent] = value
                margins.append(extents[relation.parent] - 1 - value)
            else:
                digits = unravel(values[relation.fused], [extents[p] for p in relation.parts])
                values.update(zip(relation.parts, digits, strict=True))
        origin = region.origin + (0,) * len(nest.reduce_axes)
        position = tuple(start + values[root] for start, root in zip(origin, roots, strict=True))
        axes = dict(zip(nest.axes + nest.reduce_axes, position, strict=True))
        margins += map(Substitution(axes), nest.limits)
        return cls(pending, position, tuple(m for m in margins if not is_nonnegative(m)), facts)

    def enter(self, loop: str) -> tuple[Var, Expr, Domain]:
        """Returns a variable for the loop, the condition for its body, and the domain inside."""
        stand_in = self.pending[loop]
        pending = {name: var for name, var in self.pending.items() if name != loop}
        limits, guards = [stand_in.extent], []
        for margin in self.margins:
            if stand_in in variables_of(margin):
                for inner in pending.values():
                    margin = extreme(margin, inner, inner.extent, 1)
                step = stride_of(margin, stand_in)
                if isinstance(step, int) and step < 0:
                    limits.append(distribute((margin - stand_in * step) // -step + 1))
                else:
                    guards.append(margin)
        var = variable(loop, minimum(*limits))
        bind = Substitution({stand_in: var.value})
        condition: Expr = TRUE
        margins, facts = [], self.facts
        for margin in map(bind, guards):
            condition &= nonnegative(margin)
            facts += _as_facts(distribute(margin))
        for margin in self.margins:
            is_settled = variables_of(margin).isdisjoint(pending.values())
            if is_settled and stand_in not in variables_of(margin):
                condition &= nonnegative(margin)
            elif not is_settled:
                margins.append(bind(margin))
        return (
            var,
            condition,
            Domain(pending, tuple(map(bind, self.position)), tuple(margins), facts),
        )

    def without(self, loops: Collection[str]) -> Domain:
        """Returns the domain of the other loops, as if these had exactly one iteration."""
        gone = [var for loop, var in self.pending.items() if loop in loops]
        return replace(
            self,
            pending={loop: var for loop, var in self.pending.items() if loop not in loops},
            margins=tuple(m for m in self.margins if variables_of(m).isdisjoint(gone)),
        )

    def tiles(self, loops: Collection[str]) -> list[tuple[Expr, Domain]]:
        """Lists cases, to be tried in order, that each give the tile of `loops` a known size."""
        tile = {self.pending[loop] for loop in loops}
        inside = set(self.pending.values())
        offset: Index = 0
        rooms, others = [], []
        for margin in self.margins:
            terms = terms_of(margin)[0].items()
            own = -linear((a, f) for a, f in terms if not a.variables.isdisjoint(inside))
            is_tail = not tile.isdisjoint(variables_of(own)) and variables_of(own) <= inside
            if is_tail and offset in (0, own):
                offset = own
                rooms.append(margin + own + 1)
            else:
                others.append(margin)
        if not rooms or high(offset) > 1 << 20:
            return [(TRUE, self)]
        room = minimum(*map(distribute, rooms))
        cases = []
        for least, size in _tile_sizes(room, offset):
            known = tuple(fact for x in rooms for fact in _as_facts(distribute(x - size)))
            margins = [] if is_nonnegative(size - 1 - offset) else [size - 1 - offset]
            domain = replace(self, margins=(*others, *margins), facts=self.facts + known)
            cases.append((nonnegative(room - least), domain))
        return cases or [(TRUE, self)]


def _as_facts(margin: Index) -> Facts:
    """Splits a margin into facts: if the least of several is not negative, then none is."""
    if isinstance(margin, Extremum) and margin.sign < 0:
        return tuple(fact for option in margin.operands for fact in _as_facts(option))
    return (margin,) if isinstance(margin, SymInt) else ()


def _tile_sizes(room: Index, offset: Index) -> Iterator[tuple[int, Index]]:
    """Yields pairs of a least `room`, and the tile's size from there up to the previous pair's."""
    span = high(offset) + 1
    if high(room) >= span:
        yield span, span
    # A tile of several vectors gets a case for each count of vectors, and a mask for the last.
    step = max(terms_of(offset)[0].values())
    if ceil_div(span, step) not in range(_MOST_TAILS + 1):
        step = span
    possible = {size for size in range(1, span) if _may_equal(room, size)}
    for start in reversed(range(0, span, step)):
        sizes = possible.intersection(range(start + 1, start + step + 1))
        if sizes:
            yield start + 1, sizes.pop() if len(sizes) == 1 else start + 1 + (room - 1) % step


def _may_equal(index: Index, value: int) -> bool:
    if not low(index) <= value <= high(index):
        return False
    if isinstance(index, Extremum):
        return any(_may_equal(option, value) for option in index.operands)
    terms, constant = terms_of(index)
    return not terms or (value - constant) % math.gcd(*terms.values()) == 0
