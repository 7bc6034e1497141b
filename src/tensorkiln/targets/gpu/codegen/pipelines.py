"""Rewrites a pipelined loop, so that it fills shared buffers some iterations before it reads them.

    for k in stages - 1:  fill(k); commit
    for k in n:           wait for fill(k); barrier; fill(k + stages - 1); commit; use(k)

The one barrier both shows every thread the buffers that are next used, and keeps the fill from
the buffers that the last iteration may still be reading. Indices must be flat already.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tensorkiln.base.dtypes import INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.expr import Load, const, nonnegative
from tensorkiln.ir.index import Index, round_up, variable
from tensorkiln.ir.loops import Allocate, Block, For, Scope, Statement, Store, map_terms
from tensorkiln.ir.node import Rewriter, Substitution
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen.accesses import Touched
from tensorkiln.targets.gpu.codegen.dialects import VECTOR_BYTES
from tensorkiln.targets.gpu.vocabulary import SHARED, Pipelined

STAGED = Scope("staged")
"""Shared memory whose pipeline orders every access, so that copies to it need not be waited for."""
BARRIER = loops.Invoke("TK_BARRIER", ())
_COMMIT = loops.Invoke("TK_COMMIT_COPIES", ())


def with_pipelines(statement: Statement) -> Statement:
    statement = loops.map_children(statement, with_pipelines)
    if not isinstance(statement, For) or not isinstance(statement.kind, Pipelined):
        return statement
    loop, stages = statement, statement.kind.stages
    buffers, fills, use = _parts(loop)
    rings = {x: Tensor(x.name, (stages * _pitch(x),), x.dtype) for x in buffers}

    def fill(iteration: Index) -> Statement:
        moved = map_terms(Block(fills), Substitution({loop.var: iteration}))
        filled = _in_slot(moved, rings, iteration % stages)
        return Block((loops.branch(nonnegative(loop.extent - 1 - iteration), filled), _COMMIT))

    early = variable(f"{loop.var.name}.early", stages - 1)
    wait = loops.Invoke("TK_AWAIT_COPIES", (const(stages - 2, INT32),))
    now = loop.var.value
    steady = Block((wait, BARRIER, fill(now + stages - 1), _in_slot(use, rings, now % stages)))
    # The last barrier is for when an outer loop comes back, and fills the first buffers again.
    body: Statement = Block(
        (For(early, early.extent, fill(early.value)), For(loop.var, loop.extent, steady), BARRIER)
    )
    for ring in rings.values():
        body = Allocate(ring, loops.Storage.whole(ring), STAGED, body)
    return body


def _pitch(buffer: Tensor) -> Index:
    return round_up(buffer.shape[0], VECTOR_BYTES // buffer.dtype.size)


def _parts(loop: For) -> tuple[list[Tensor], tuple[Statement, ...], Statement]:
    """Returns the shared buffers that a loop's body starts with, what fills them, and the rest."""
    buffers, fills, rest = list[Tensor](), list[Statement](), loop.body
    written = Touched.by(loop).written
    while isinstance(rest, Allocate) and rest.scope is SHARED and isinstance(rest.body, Block):
        fill, *later = rest.body.body
        touched = Touched.by(fill)
        if touched.written != {rest.tensor} or not written.isdisjoint(touched.read):
            break
        buffers.append(rest.tensor)
        fills.append(fill)
        rest = loops.block(later)
    if not buffers:
        raise ScheduleError(f"{loop.var} is pipelined, but does not start by filling shared memory")
    return buffers, tuple(fills), rest


def _in_slot(statement: Statement, rings: dict[Tensor, Tensor], slot: Index) -> Statement:
    def moved(term: Any) -> Any:
        if isinstance(term, Load) and term.tensor in rings:
            return rings[term.tensor][term.operands[0] + slot * _pitch(term.tensor)]
        return term

    def stored(each: Statement) -> Statement:
        if isinstance(each, Store) and each.tensor in rings:
            element = moved(each.tensor[each.indices])
            return replace(each, tensor=element.tensor, indices=element.operands)
        return loops.map_children(each, stored)

    return stored(map_terms(statement, Rewriter(moved)))
