"""Proves bounds on symbolic integers. Every answer is safe; none need be the tightest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from tensorkiln.ir.index import (
    Extremum,
    FloorDiv,
    Index,
    Mod,
    Product,
    Sum,
    SymInt,
    Var,
    complexity,
    extremum,
    high,
    linear,
    low,
    product,
    terms_of,
)
from tensorkiln.ir.samples import is_seen_above

Facts: TypeAlias = tuple[SymInt, ...]
"""Indices that are known not to be negative."""

_PROOF_STEPS = 6
_MOST_CHOICES = 4
_LARGE = 1 << 20
_NO_GOAL = -(1 << 200)


def is_nonnegative(index: Index, facts: Facts = ()) -> bool:
    """Says whether an index is proven to be at least zero."""
    if isinstance(index, int):
        return index >= 0
    if index.low >= 0 or index.high < 0:
        return index.low >= 0
    return _ceiling(-index, 0, facts, _PROOF_STEPS) <= 0


def without_carries(term: Any, facts: Facts) -> Any:
    """Rewrites a quotient or remainder whose dividend is proven to be below its divisor.

    The last tile of a split has variables whose ranges alone reach past the end.
    """
    if isinstance(term, FloorDiv | Mod):
        dividend, divisor = term.operands
        if low(dividend) >= 0 and is_nonnegative(divisor - 1 - dividend, facts):
            return 0 if isinstance(term, FloorDiv) else dividend
    return term


def ceiling(index: Index) -> int:
    """Returns a constant that `index` never exceeds."""
    return _ceiling(index, _NO_GOAL, (), _PROOF_STEPS)


@lru_cache(maxsize=1 << 16)
def _ceiling(index: Index, goal: int, facts: Facts, steps: int) -> int:
    """Searches for a low ceiling, and stops at the first that is at most `goal`."""
    best = high(index)
    if isinstance(index, int) or best <= goal or steps == 0 or index.low > goal > _NO_GOAL:
        return best
    if goal > _NO_GOAL and is_seen_above(index, goal, facts):
        return best
    terms, _ = terms_of(index)
    choices = [atom for atom in terms if isinstance(atom, Extremum)]
    if choices and len(choices) <= _MOST_CHOICES:
        # Where every case must hold comes first, so that each can have its own way to the goal.
        atom = max(choices, key=lambda choice: terms[choice] * choice.sign > 0)
        factor = terms[atom]
        rest = index - atom * factor
        cases = (_ceiling(rest + x * factor, goal, facts, steps) for x in atom.operands)
        best = min(best, max(cases) if factor * atom.sign > 0 else min(cases))
    if choices:
        return best  # Relaxing would build minima and maxima, which calls for proofs without end.
    for larger, scale, remaining in _relaxations(index, facts):
        scaled_goal = goal if goal == _NO_GOAL else goal * scale + scale - 1
        best = min(best, _ceiling(larger, scaled_goal, remaining, steps - 1) // scale)
        if best <= goal:
            break
    return best


def _relaxing_order(atom: SymInt) -> tuple[bool, int]:
    """Puts the outermost quotient of a size first, as its terms may cancel the others.

    A small one comes last, since its own range bounds it more tightly.
    """
    return (True, 0) if atom.high < _LARGE else (False, -complexity(atom))


def _relaxations(index: SymInt, facts: Facts) -> Iterator[tuple[Index, int, Facts]]:
    """Yields simpler indices, each at least `scale * index`, with the facts still unused."""
    terms, _ = terms_of(index)
    for fact in facts:
        for atom, factor in terms_of(fact)[0].items():
            if terms.get(atom, 0) * factor < 0:
                larger = index * abs(factor) + fact * abs(terms[atom])
                yield larger, abs(factor), tuple(other for other in facts if other is not fact)
                break
    loops = [v for v in index.variables if isinstance(v, Var) and isinstance(v.extent, SymInt)]
    if loops:
        innermost = max(loops, key=lambda var: (var.depth, var.order))
        yield extreme(index, innermost, innermost.extent, 1), 1, facts
    for atom in sorted(terms, key=_relaxing_order):
        factor = terms[atom]
        if isinstance(atom, FloorDiv) and isinstance(atom.operands[1], int) and len(terms) > 1:
            dividend, divisor = atom.operands
            scale = divisor // math.gcd(factor, divisor)
            exact = dividend - (divisor - 1 if factor < 0 else 0)
            yield (
                (index - atom * factor) * scale + exact * (factor * scale // divisor),
                scale,
                facts,
            )
            return
        if isinstance(atom, Mod) and factor > 0 and len(terms) > 1:
            dividend, divisor = atom.operands
            if isinstance(divisor, SymInt):
                yield index + (divisor - 1 - atom) * factor, 1, facts
            if low(dividend) >= 0:
                yield index + (dividend - atom) * factor, 1, facts
            return


@lru_cache(maxsize=1 << 16)
def extreme(index: Index, var: Var, extent: Index, sign: int) -> Index:
    """Bounds `index` as `var` runs over `range(extent)`: from above if `sign` is 1, else below."""
    if isinstance(index, int) or var not in index.variables:
        return index
    if index is var:
        return extent - 1 if sign > 0 else 0
    if isinstance(index, Sum):
        terms, constant = terms_of(index)
        moving = [atom for atom in terms if var in atom.variables]
        if len(moving) > 1 and any(isinstance(atom, Extremum) for atom in moving):
            # Bounded apart, 6*i + min(6, n - 6*i) would lose that it never passes n.
            distributed = distribute(index, var)
            if distributed is not index:
                return extreme(distributed, var, extent, sign)
        return linear(
            ((extreme(a, var, extent, sign if f > 0 else -sign), f) for a, f in terms.items()),
            constant,
        )
    if isinstance(index, Extremum):
        return extremum(tuple(extreme(x, var, extent, sign) for x in index.operands), index.sign)
    if isinstance(index, Product) and all(factor.low >= 0 for factor in index.operands):
        bounds = [extreme(factor, var, extent, sign) for factor in index.operands]
        return product(extremum((bound, 0), 1) if sign < 0 else bound for bound in bounds)
    if isinstance(index, FloorDiv | Mod):
        dividend: Index = index.operands[0]
        divisor: Index = index.operands[1]
        if isinstance(divisor, int) or var not in divisor.variables:
            if isinstance(index, FloorDiv):
                return extreme(dividend, var, extent, sign) // divisor
            if sign > 0 and isinstance(divisor, SymInt):
                return divisor - 1
    return index.high if sign > 0 else index.low


def distribute(index: Index, var: SymInt | None = None) -> Index:
    """Moves a sum inside its minima and maxima (those over `var`, if given).

    That lets terms cancel: `min(i + 5, n) - i` becomes `min(5, n - i)`. Each of them doubles the
    result, so a sum with many is left as it is.
    """
    terms = terms_of(index)[0] if isinstance(index, Sum) else {}
    choices = [a for a in terms if isinstance(a, Extremum) and (var is None or var in a.variables)]
    if not 0 < len(choices) <= _MOST_CHOICES:
        return index
    atom, factor = choices[0], terms[choices[0]]
    rest = index - atom * factor
    options = tuple(distribute(rest + x * factor, var) for x in atom.operands)
    return extremum(options, atom.sign if factor > 0 else -atom.sign)
