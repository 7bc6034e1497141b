"""Places the requests of the prefetching steps in lowered loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import loads_in, nonnegative
from tensorkiln.ir.index import (
    Index,
    SymInt,
    Var,
    ceil_div,
    maximum,
    minimum,
    stride_of,
    terms_of,
    total,
    unravel,
)
from tensorkiln.ir.loops import (
    For,
    Prefetch,
    Statement,
    Storage,
    Store,
    block,
    branch,
    children,
    map_children,
)
from tensorkiln.ir.node import Substitution, substitute, variables_of
from tensorkiln.ir.tensor import Indices, Tensor
from tensorkiln.schedule.regions import corners_of
from tensorkiln.schedule.state import Lookahead

_LINE_BYTES = 64

_Requests: TypeAlias = Callable[[Index, Index], list[Statement]]
"""Gives the requests of one turn, from its number and the count of turns."""


def with_lookahead(body: Statement, ahead: Lookahead, storage: Storage, over: Var) -> Statement:
    """Adds prefetch requests to `body`, which is one iteration of `ahead.over`."""
    requests = _FORMS[ahead.form](body, ahead, storage, over)
    if requests is None:
        return body

    def with_requests(inner: Statement, turn: Index, turns: Index) -> Statement:
        return block([*requests(turn, turns), inner])

    def visit(statement: Statement, turn: Index, turns: Index) -> Statement:
        if not isinstance(statement, For):
            return map_children(statement, lambda child: visit(child, turn, turns))
        var = statement.var
        # A last block that is cut short is taken as whole, so that the shares are constants.
        is_open = any(not isinstance(x, Var) for x in variables_of(statement.extent))
        is_whole = ahead.form == "lines" or ahead.length or not is_open
        extent = _count(statement) if is_whole else statement.extent
        place = with_requests if var.name.rstrip("<=>") == ahead.at else visit
        inner = place(statement.body, turn * extent + var.value, turns * extent)
        return replace(statement, body=inner)

    return (with_requests if ahead.at == ahead.over else visit)(body, 0, 1)


def _count(loop: For) -> int:
    return max(ceiling(loop.extent), 1)


def _stretch(body: Statement, ahead: Lookahead, storage: Storage, over: Var) -> _Requests | None:
    corners = corners_of(body, [ahead.tensor])
    if corners is None:
        return None
    first, last = corners
    stretch = (storage.offset(last) - storage.offset(first) + 1) * ahead.tensor.dtype.size
    stretch = min(ceiling(stretch), ceiling(storage.size) * ahead.tensor.dtype.size, 1 << 30)
    if ahead.length:
        stretch = ahead.length * ahead.tensor.dtype.size

    def requests(turn: Index, turns: Index) -> list[Statement]:
        share = ceil_div(stretch, maximum(turns, 1))
        # Enough requests for the fewest turns that there can be.
        fewest = math.gcd(terms_of(turns)[1], *terms_of(turns)[0].values()) or 1
        lines = min(-(-stretch // (fewest * _LINE_BYTES)), ahead.most_lines)
        share = minimum(share, lines * _LINE_BYTES)
        start = stretch * ahead.distance + turn * share
        level = 1 if ahead.at == ahead.over else 2

        def request(line: Index) -> Statement:
            return Prefetch(ahead.tensor, first, start + line * _LINE_BYTES, level)

        if isinstance(share, int) or lines == 1:
            return [request(line) for line in range(lines)]
        # A whole block needs fewer requests, and the rest would take time from its arithmetic.
        usual = min(-(-stretch // (max(ceiling(turns), 1) * _LINE_BYTES)), lines)
        is_short = nonnegative(share - 2 * usual * _LINE_BYTES)
        others = branch(is_short, block(map(request, range(usual, lines))))
        return [*map(request, range(usual)), others]

    return requests


def _lines(body: Statement, ahead: Lookahead, storage: Storage, over: Var) -> _Requests | None:
    """Numbers the lines of the body's first access by the loops around it."""
    indices, loops = next(_accesses(body, ahead.tensor, ()), ((), ()))
    offset = storage.offset(indices) * ahead.tensor.dtype.size if indices else 0
    if not isinstance(offset, SymInt) or offset.reads:
        return None
    inner, counts, strides = {loop.var for loop in loops}, list[int](), list[Index]()
    for loop in loops:
        stride = stride_of(offset, loop.var)
        if stride is None or not inner.isdisjoint(variables_of(stride)):
            return None
        if stride != 0:
            step = max(_LINE_BYTES // abs(stride), 1) if isinstance(stride, int) else 1
            counts.append(-(-_count(loop) // step))
            strides.append(stride * step)
    first = tuple(map(Substitution(dict.fromkeys(inner, 0)), indices))
    here, lines = storage.offset(first) * ahead.tensor.dtype.size, math.prod(counts)
    start = substitute(here, {over: over.value + ahead.distance}) - here

    def requests(turn: Index, turns: Index) -> list[Statement]:
        assert isinstance(turns, int)
        share = min(-(-lines // turns), ahead.most_lines)
        first_line = turn * share if share > 1 else turn // (turns // lines)
        places = (unravel(first_line + line, counts) for line in range(share))
        offsets = (total(d * n for d, n in zip(at, strides, strict=True)) for at in places)
        return [Prefetch(ahead.tensor, first, start + at, 2) for at in offsets]

    return requests


def _beyond(body: Statement, ahead: Lookahead, storage: Storage, over: Var) -> _Requests:
    end, lines = storage.size * ahead.tensor.dtype.size, ceil_div(ahead.length or 1, _LINE_BYTES)

    def requests(turn: Index, turns: Index) -> list[Statement]:
        line = (over.value * turns + turn) % lines
        return [Prefetch(ahead.tensor, storage.origin, end + line * _LINE_BYTES, 2)]

    return requests


_FORMS = {"stretch": _stretch, "lines": _lines, "beyond": _beyond}


def _accesses(
    statement: Statement, tensor: Tensor, loops: tuple[For, ...]
) -> Iterator[tuple[Indices, tuple[For, ...]]]:
    """Yields the indices of each access to a tensor, with the loops around it."""
    if isinstance(statement, Store):
        if statement.tensor is tensor:
            yield statement.indices, loops
        yield from ((x.operands, loops) for x in loads_in([statement.value]) if x.tensor is tensor)
    inside = (*loops, statement) if isinstance(statement, For) else loops
    for child in children(statement):
        yield from _accesses(child, tensor, inside)
