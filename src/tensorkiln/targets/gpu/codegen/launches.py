"""Cuts a function into launches: all of one's blocks finish before the next starts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.memory_plan import buffer_bytes
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling, extreme
from tensorkiln.ir.index import Index, ceil_div, maximum, minimum, product, variable
from tensorkiln.ir.loops import (
    Allocate,
    For,
    LoopKind,
    Statement,
    map_children,
    map_terms,
    statements_in,
)
from tensorkiln.ir.node import Substitution
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen.accesses import Touched, allocated_in, has_loop
from tensorkiln.targets.gpu.vocabulary import BLOCK, SHARED, SPREAD, THREAD_X, THREADS

_ROUTINE_THREADS = 32
_UNBOUNDED = 1 << 20


@dataclass(frozen=True)
class Launch:
    body: Statement
    grid: tuple[Index, ...]
    """For each block loop, outermost first, an extent that depends on no other loop."""
    threads: tuple[int, ...]
    """Along x and y."""
    scratch: dict[Tensor, Index]
    """The place in the workspace of each buffer that launches share."""
    scratch_end: Index

    @property
    def blocks(self) -> Index:
        return product(self.grid)


def launches_of(
    statement: Statement, scratch: dict[Tensor, Index] | None = None, end: Index = 0
) -> Iterator[Launch]:
    scratch = scratch or {}
    if isinstance(statement, Allocate) and statement.scope is loops.SCRATCH:
        inside = {**scratch, statement.tensor: end}
        yield from launches_of(statement.body, inside, end + buffer_bytes(statement))
    elif isinstance(statement, loops.Block) and not any(
        isinstance(each, loops.Let) for each in statement.body
    ):
        for each in statement.body:
            yield from launches_of(each, scratch, end)
    else:
        if isinstance(statement, For) and statement.kind is loops.PARALLEL:
            statement = _as_grid(statement)
        threads = tuple(_thread_count(statement, kind) for kind in THREADS)
        idle = tuple(kind for kind, count in zip(THREADS, threads, strict=True) if count > 1)
        body = _with_every_axis(statement, idle, allocated_in(statement, SPREAD))
        yield Launch(body, _grid(statement), threads, scratch, end)


def _as_grid(loop: For) -> For:
    """Gives each of a routine's independent rows a thread."""
    block = variable(f"{loop.var.name}.o", ceil_div(loop.extent, _ROUTINE_THREADS))
    first = block.value * _ROUTINE_THREADS
    thread = variable(f"{loop.var.name}.i", minimum(loop.extent - first, _ROUTINE_THREADS))
    body = map_terms(loop.body, Substitution({loop.var: first + thread.value}))
    return For(block, block.extent, For(thread, thread.extent, body, THREAD_X), BLOCK)


def _thread_count(statement: Statement, kind: LoopKind) -> int:
    count = 1
    for loop in statements_in(statement):
        if isinstance(loop, For) and loop.kind is kind:
            count = max(count, min(ceiling(loop.extent), loop.var.high + 1))
            if count > _UNBOUNDED:
                raise ScheduleError(f"{loop.var} is {kind.name}, but has no bound: split it first")
    return count


def _grid(statement: Statement) -> tuple[Index, ...]:
    outer: list[For] = []
    extents = []
    while has_loop(statement, BLOCK):
        if isinstance(statement, For) and statement.kind is BLOCK:
            extent = statement.extent
            for loop in reversed(outer):
                extent = extreme(extent, loop.var, loop.extent, 1)
            outer.append(statement)
            extents.append(maximum(extent, 0))
        elif not _only_wraps(statement):
            raise ScheduleError("block loops must be outermost, with nothing between them")
        statement = loops.children(statement)[0]
    return tuple(extents)


def _only_wraps(statement: Statement) -> bool:
    if isinstance(statement, For):
        return statement.extent == 1 and statement.kind not in THREADS
    return isinstance(statement, loops.If) and statement.otherwise == loops.Block(())


def _with_every_axis(
    statement: Statement, idle: tuple[LoopKind, ...], spread: set[Tensor]
) -> Statement:
    """Leaves whatever has no loop along an axis of the block to the first thread there.

    What is only kept in `spread` buffers is instead computed by every thread.
    """
    if not idle or (written := Touched.by(statement).written) <= spread:
        return statement
    is_shared = allocated_in(statement, SHARED) or not written.isdisjoint(spread)
    if not has_loop(statement, BLOCK, *THREADS) and not is_shared:
        for kind in idle:
            statement = For(variable(kind.name, 1), 1, statement, kind)
        return statement
    if isinstance(statement, Allocate) and statement.scope is loops.LOCAL:
        raise ScheduleError(
            f"threads would share the local buffer of {statement.tensor.name}: "
            f"make it {SHARED.name} or {SPREAD.name}"
        )
    if isinstance(statement, For) and statement.kind in THREADS:
        rest = tuple(kind for kind in idle if kind is not statement.kind)
        return replace(statement, body=_with_every_axis(statement.body, rest, spread))
    return map_children(statement, lambda child: _with_every_axis(child, idle, spread))
