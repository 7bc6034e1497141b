"""Cuts a lowered loop so that its middle part runs with no border tests and no tails."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from tensorkiln.ir.bounds import distribute, extreme, is_nonnegative
from tensorkiln.ir.expr import FALSE, TRUE, NonNegative, all_of, nonnegative
from tensorkiln.ir.index import (
    Extremum,
    Index,
    Var,
    ceil_div,
    maximum,
    minimum,
    stride_of,
    variable,
)
from tensorkiln.ir.loops import For, Statement, block, branch, map_terms, statements_in, terms_in
from tensorkiln.ir.node import Rewriter, Substitution, Term, variables_of, walk

MIDDLE_MARK = "="
"""Ends the name of a partitioned loop's middle part."""


def partition_loop(loop: For, outer: Collection[Var]) -> Statement:
    """Cuts a loop so that its middle has no border tests. `outer` are the enclosing variables.

    Border tests that this loop has no say in are made once, in front of it.
    """
    margins = {
        term: _least(term.operands[0], {*outer, loop.var})
        for term, _, _ in _likely(loop.body)
        if isinstance(term, NonNegative)
    }
    settled = {
        term: nonnegative(margin)
        for term, margin in margins.items()
        if loop.var not in variables_of(margin) and nonnegative(margin) is not FALSE
    }
    body = map_terms(loop.body, Rewriter(lambda term: TRUE if term in settled else term))
    inland = _cut(replace(loop, body=body), outer)
    return branch(all_of(dict.fromkeys(settled.values())), inland, loop)


def _cut(loop: For, outer: Collection[Var]) -> Statement:
    starts: list[Index] = [0]
    stops: list[Index] = [loop.extent]
    simpler: dict[Term, Any] = {}
    for term, margins, replacement in _likely(loop.body):
        worst = [_factored(_least(x, {*outer, loop.var}), loop.var) for x in margins]
        steps = [stride_of(margin, loop.var) for margin in worst]
        if all(isinstance(step, int) and step for step in steps):
            simpler[term] = replacement
            for margin, step in zip(worst, steps, strict=True):
                assert isinstance(step, int)
                rest = margin - loop.var * step
                if step > 0:
                    starts.append(ceil_div(-rest, step))
                else:
                    stops.append(rest // -step + 1)
    if not simpler:
        return loop
    start = minimum(maximum(*starts), maximum(loop.extent, 0))
    stop = maximum(minimum(*stops), start)
    steady = map_terms(loop.body, Rewriter(lambda term: simpler.get(term, term)))
    parts = [
        ("<", 0, start, loop.body),
        (MIDDLE_MARK, start, stop, steady),
        (">", stop, loop.extent, loop.body),
    ]
    return block(
        _part(loop, mark, first, last - first, body)
        for mark, first, last, body in parts
        if not is_nonnegative(first - last)
    )


def _factored(margin: Index, var: Var) -> Index:
    """Takes a variable out of a maximum whose options all move alike with it."""
    largest = distribute(margin, var)
    if not isinstance(largest, Extremum) or largest.sign < 0:
        return margin
    step, *others = {stride_of(option, var) for option in largest.operands}
    if others or not isinstance(step, int):
        return margin
    return maximum(*(option - var * step for option in largest.operands)) + var * step


def _part(loop: For, mark: str, first: Index, extent: Index, body: Statement) -> For:
    var = variable(loop.var.name + mark, extent)
    return For(var, extent, map_terms(body, Substitution({loop.var: first + var.value})), loop.kind)


def _likely(body: Statement) -> Iterator[tuple[Term, list[Index], Any]]:
    """Yields each term that is simpler where no margin is negative, its margins, and that form."""
    for term in walk(term for statement in statements_in(body) for term in terms_in(statement)):
        if term.reads:
            continue
        if isinstance(term, NonNegative):
            yield term, [term.operands[0]], TRUE
        elif isinstance(term, Extremum) and term.sign < 0 and isinstance(term.operands[0], int):
            full = term.operands[0]
            yield term, [other - full for other in term.operands[1:]], full


def _least(margin: Index, fixed: Collection[Var]) -> Index:
    while inner := [v for v in variables_of(margin) if isinstance(v, Var) and v not in fixed]:
        var = max(inner, key=lambda var: (var.depth, var.order))
        margin = extreme(margin, var, var.extent, -1)
    return margin
