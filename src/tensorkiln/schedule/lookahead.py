"""Places the requests of a `prefetch` step in lowered loops."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.index import Index, minimum
from tensorkiln.ir.loops import Allocate, Block, For, If, Prefetch, Statement, Storage, block
from tensorkiln.schedule.regions import corners_of
from tensorkiln.schedule.state import Lookahead

_LINE_BYTES = 64
_MOST_LINES = 32
"""More requests than this in one iteration would only stall it."""


def with_lookahead(body: Statement, ahead: Lookahead, storage: Storage) -> Statement:
    """`body` is one iteration of `ahead.over`."""
    corners = corners_of(body, [ahead.tensor])
    if corners is None:
        return body
    first, last = corners
    stretch = (storage.offset(last) - storage.offset(first) + 1) * ahead.tensor.dtype.size
    stretch = min(ceiling(stretch), ceiling(storage.size) * ahead.tensor.dtype.size, 1 << 30)

    def with_requests(inner: Statement, turn: Index, turns: Index) -> Statement:
        share = -(-stretch // turns) if isinstance(turns, int) and turns else _LINE_BYTES
        lines = min(-(-share // _LINE_BYTES), _MOST_LINES)
        start = stretch * ahead.distance + minimum(turn * share, stretch)
        level = 1 if ahead.at == ahead.over else 2
        requests = (
            Prefetch(ahead.tensor, first, start + line * _LINE_BYTES, level)
            for line in range(lines)
        )
        return block([*requests, inner])

    def visit(statement: Statement, turn: Index, turns: Index) -> Statement:
        match statement:
            case For(var=var):
                count = statement.extent if not _varies(statement.extent) else var.high + 1
                turn, turns = turn * count + var.value, turns * count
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


def _varies(extent: Index) -> bool:
    """Whether it is a tile's extent, which is better taken as the full tile's."""
    return not isinstance(extent, int) and extent.high < 1 << 20
