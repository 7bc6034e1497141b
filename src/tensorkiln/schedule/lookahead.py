"""Places the requests of a `prefetch` step in lowered loops."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.index import Index, ceil_div, maximum, minimum, terms_of
from tensorkiln.ir.loops import (
    Allocate,
    Block,
    For,
    If,
    Prefetch,
    Statement,
    Storage,
    block,
)
from tensorkiln.schedule.regions import corners_of
from tensorkiln.schedule.state import Lookahead

_LINE_BYTES = 64


def with_lookahead(body: Statement, ahead: Lookahead, storage: Storage) -> Statement:
    """Adds prefetch requests to `body`, which is one iteration of `ahead.over`."""
    corners = corners_of(body, [ahead.tensor])
    if corners is None:
        return body
    first, last = corners
    stretch = (storage.offset(last) - storage.offset(first) + 1) * ahead.tensor.dtype.size
    stretch = min(ceiling(stretch), ceiling(storage.size) * ahead.tensor.dtype.size, 1 << 30)
    if ahead.length:
        stretch = ahead.length * ahead.tensor.dtype.size

    def with_requests(inner: Statement, turn: Index, turns: Index) -> Statement:
        turns = ceiling(turns) if ahead.length else turns
        share = ceil_div(stretch, maximum(turns, 1))
        # Enough requests for the fewest turns that there can be. With more, they overlap.
        fewest = math.gcd(terms_of(turns)[1], *terms_of(turns)[0].values()) or 1
        lines = min(-(-stretch // (fewest * _LINE_BYTES)), ahead.most_lines)
        share = minimum(share, lines * _LINE_BYTES)
        done = turn * share if ahead.length else minimum(turn * share, stretch)
        start = stretch * ahead.distance + done
        level = 1 if ahead.at == ahead.over else 2
        offsets = (start + line * _LINE_BYTES for line in range(lines))
        return block([*(Prefetch(ahead.tensor, first, at, level) for at in offsets), inner])

    def visit(statement: Statement, turn: Index, turns: Index) -> Statement:
        match statement:
            case For(var=var):
                turn, turns = turn * statement.extent + var.value, turns * statement.extent
                place = with_requests if var.name.rstrip("<=>") == ahead.at else visit
                return replace(statement, body=place(statement.body, turn, turns))
            case Block():
                return Block(tuple(visit(child, turn, turns) for child in statement.body))
            case If():
                sides = (visit(side, turn, turns) for side in (statement.body, statement.otherwise))
                return If(statement.condition, *sides)
            case Allocate():
                return replace(statement, body=visit(statement.body, turn, turns))
        return statement

    return (with_requests if ahead.at == ahead.over else visit)(body, 0, 1)
