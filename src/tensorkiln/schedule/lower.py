"""Turns a schedule into the loop IR.

A loop's body is lowered before the producers that it holds, and each producer is then computed
over whatever box that finished body reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.bounds import Facts, ceiling, without_carries
from tensorkiln.ir.expr import Guard, loads_in, local
from tensorkiln.ir.index import Symbol, Var
from tensorkiln.ir.loops import (
    VECTORISED,
    Allocate,
    For,
    Function,
    Let,
    Statement,
    Storage,
    Store,
    block,
    branch,
)
from tensorkiln.ir.node import Rewriter, Substitution
from tensorkiln.ir.tensor import Indices
from tensorkiln.schedule.domain import Domain
from tensorkiln.schedule.legality import followed_axes, top_level_order
from tensorkiln.schedule.long_sums import LongSum
from tensorkiln.schedule.lookahead import with_lookahead
from tensorkiln.schedule.partitioning import partition_loop
from tensorkiln.schedule.regions import IndexBox, region_of
from tensorkiln.schedule.state import Nest, Schedule, Split

_MOST_COPIES = 256
"""The largest extent of a loop that is unrolled or vectorised."""

_Visit: TypeAlias = Callable[[Indices], Statement]


def lower(s: Schedule, name: str, symbols: Sequence[Symbol] = ()) -> Function:
    """Lowers a schedule to a function whose buffers are the inputs it reads, then the outputs.

    What depends on extents is refused here, as they are not known when a step is taken.
    """
    lowering = _Lowering(s)
    body = block(
        lowering.stage(nest, IndexBox.whole(nest.outputs[0].shape), ())
        for nest in top_level_order(s)
    )
    for nest in reversed(s.nests.values()):
        if not nest.stored_at and (nest.follows or not nest.computed_at):
            body = lowering.allocate(nest, IndexBox.whole(nest.outputs[0].shape), body)
    arguments = [tensor for tensor in s.inputs if s.readers(tensor)] + s.outputs
    buffers = tuple((tensor, s.storage(tensor)) for tensor in arguments)
    return Function(name, buffers, tuple(symbols), body)


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self._s = schedule
        self._open: list[Var] = []
        """The variables of the loops being lowered."""
        self._long_sums: dict[str, LongSum | None] = {}

    def stage(self, nest: Nest, region: IndexBox, facts: Facts) -> Statement:
        if nest.routine:
            return nest.routine.body
        return self._loops(nest, Domain.of(nest, region, facts))

    def allocate(self, nest: Nest, region: IndexBox, body: Statement) -> Statement:
        for tensor in nest.outputs:
            if tensor not in self._s.outputs:
                held = region.capacity(tensor.shape)
                storage = Storage(held.origin, held.extents, self._s.layout(tensor), nest.padding)
                size, most = storage.size * tensor.dtype.size, nest.scope.max_bytes
                if most is not None and not (isinstance(size, int) and size <= most):
                    raise ScheduleError(
                        f"{tensor.name} needs {size} bytes, but a {nest.scope.name} buffer holds "
                        f"at most {most}: compute it at an inner loop"
                    )
                body = Allocate(tensor, storage, nest.scope, body)
        return body

    def _loops(self, nest: Nest, domain: Domain, visit: _Visit | None = None) -> Statement:
        """Lowers the pending loops, with the reduction's initialisation if it is due.

        With `visit`, they apply that to each element in place of the stage's own work.
        """
        depth = len(nest.loops) - len(domain.pending)
        if not nest.reducer or visit or depth != nest.init_position:
            return self._loop(nest, domain, visit)
        start = self._each(nest, domain, partial(_identity, nest, self._own_lanes(nest)))
        long_sum = self._long_sums[nest.name] = LongSum.of(nest, domain)
        reduction = self._loop(nest, domain, None)
        region = long_sum and region_of(start, nest.outputs, domain.facts, written=True)
        if not long_sum or not region:
            return block([start, reduction])
        first, last = (self._each(nest, domain, x) for x in (long_sum.start, long_sum.finish))
        held = region.capacity(long_sum.sums.shape)
        storage = Storage(held.origin, held.extents, self._s.layout(long_sum.sums), nest.padding)
        return long_sum.allocate(nest, storage, block([start, first, reduction, last]))

    def _each(self, nest: Nest, domain: Domain, visit: _Visit) -> Statement:
        """Visits each accumulator that the pending loops reduce into."""
        return self._loop(nest, domain.without(nest.reduce_loops), visit)

    def _loop(self, nest: Nest, domain: Domain, visit: _Visit | None) -> Statement:
        if not domain.pending:
            at = domain.position[: len(nest.axes)]
            return visit(at) if visit else _element(nest, domain, self._own_lanes(nest))
        name = next(iter(domain.pending))
        kind = nest.kind(name)
        var, condition, inside = domain.enter(name)
        if kind.bounded and ceiling(var.extent) > _MOST_COPIES:
            raise ScheduleError(
                f"{name} is {kind.name}, but its extent {var.extent} may exceed {_MOST_COPIES}: "
                "split it first"
            )
        self._open.append(var)
        body = self._tiles(nest, name, inside, _peeled_at(nest, name, inside), visit)
        self._open.pop()
        loop = For(var, var.extent, branch(condition, body), kind)
        lowered = partition_loop(loop, self._open) if name in nest.partitioned else loop
        long_sum = self._long_sums.get(nest.name)
        if long_sum and name in long_sum.periods:
            return long_sum.in_blocks(lowered, name, self._each(nest, domain, long_sum.carry))
        return lowered

    def _own_lanes(self, nest: Nest) -> int:
        """Returns the block's size if each vector of a stage is a block of its own buffer, or 0."""
        parts = self._s.layout(nest.outputs[0]).parts
        if not nest.computed_at or nest.stored_at or nest.follows or nest.limits or not parts:
            return 0
        if self._s.is_output(nest):  # What lies past the end of its row may be another value.
            return 0
        axis, block = parts[-1]
        root = nest.spatial_roots[axis]
        is_cut = Split(root, f"{root}.o", f"{root}.i", block, "guard") in nest.relations
        return block if is_cut and nest.kind(f"{root}.i") is VECTORISED else 0

    def _tiles(
        self, nest: Nest, loop: str, domain: Domain, peeled: list[set[str]], visit: _Visit | None
    ) -> Statement:
        """Lowers a copy of the loop's body for each size of each tile that is peeled here."""
        if not peeled and loop == nest.unswitched:
            return self._sides(nest, loop, domain)
        if not peeled:
            body = self._loops(nest, domain, visit)
            return body if visit else self._with_guests(nest, loop, body, domain.facts)
        *cases, (_, last) = domain.tiles(peeled[0])
        chain = self._tiles(nest, loop, last, peeled[1:], visit)
        for condition, case in reversed(cases):
            chain = branch(condition, self._tiles(nest, loop, case, peeled[1:], visit), chain)
        return chain

    def _sides(self, nest: Nest, loop: str, domain: Domain) -> Statement:
        """Lowers a copy of the loop's body for each side of the stage's guard."""
        (value,) = nest.values
        if not isinstance(value, Guard):  # Inlining has settled the condition.
            return self._tiles(replace(nest, unswitched=None), loop, domain, [], None)
        test, *sides = value.operands
        test = Substitution(dict(zip(nest.axes, domain.position, strict=True)))(test)
        if not test.variables.isdisjoint(domain.pending.values()):
            raise ScheduleError(f"the guard of {nest.name} varies inside {loop}")
        for load in loads_in([test]):
            # The boxes of inner stages are inferred from what is stored, and not from tests.
            if (producer := self._s.producer(load.tensor)) and producer.computed_at:
                raise ScheduleError(f"{producer.name} is tested in {loop}: leave it at the top")
        copies = (replace(nest, values=(side,), unswitched=None) for side in sides)
        return branch(test, *(self._tiles(copy, loop, domain, [], None) for copy in copies))

    def _with_guests(self, host: Nest, loop: str, body: Statement, facts: Facts) -> Statement:
        """Adds the stages, buffers and prefetches that belong in an iteration of `loop`."""
        nests = list(self._s.nests.values())
        followers = [nest for nest in nests if nest.computed_at == loop and nest.follows]
        if followers and (done := region_of(body, host.outputs, facts, written=True)):
            body = block([body, *(self._follower(nest, host, done, facts) for nest in followers)])
        for nest in reversed(nests):
            if nest.computed_at == loop and not nest.follows:
                region = region_of(body, nest.outputs, facts)
                if region is not None:
                    region = region.widened(nest.least_extents, nest.outputs[0].shape, facts)
                    body = block([self.stage(nest, region, facts), body])
                    body = body if nest.stored_at else self.allocate(nest, region, body)
        for nest in nests:
            if nest.stored_at == loop and (region := region_of(body, nest.outputs, facts, True)):
                body = self.allocate(nest, region, body)
            for ahead in nest.lookaheads:
                if ahead.over == loop:
                    storage = self._s.storage(ahead.tensor)
                    body = with_lookahead(body, ahead, storage, self._open[-1])
        return body

    def _follower(self, nest: Nest, host: Nest, done: IndexBox, facts: Facts) -> Statement:
        axes = followed_axes(nest, host)
        region = replace(
            done,
            origin=tuple(done.origin[axis] for axis in axes),
            extents=tuple(done.extents[axis] for axis in axes),
        )
        return self.stage(nest, region, facts)


def _peeled_at(nest: Nest, loop: str, inside: Domain) -> list[set[str]]:
    """Lists the loops of each tile whose position is settled by entering `loop`."""
    tiles = []
    for relation in nest.relations:
        if isinstance(relation, Split) and relation.tail == "peel":
            outer, inner = nest.leaves(relation.outer), nest.leaves(relation.inner)
            if (
                loop in outer
                and outer.isdisjoint(inside.pending)
                and inner <= inside.pending.keys()
            ):
                tiles.append(inner)
    return tiles


def _identity(nest: Nest, own_lanes: int, at: Indices) -> Statement:
    assert nest.reducer
    values = nest.reducer.identity([tensor.dtype for tensor in nest.outputs])
    return block(
        Store(t, at, v, None, own_lanes) for t, v in zip(nest.outputs, values, strict=True)
    )


def _element(nest: Nest, domain: Domain, own_lanes: int) -> Statement:
    at, reducer = domain.position[: len(nest.axes)], nest.reducer
    place = Substitution(dict(zip(nest.axes + nest.reduce_axes, domain.position, strict=True)))
    within = Rewriter(partial(without_carries, facts=domain.facts))
    values = [within(place(value)) for value in nest.values]
    if not reducer or reducer.op:
        combine = reducer.op if reducer else None
        return block(
            Store(t, at, v, combine, own_lanes) for t, v in zip(nest.outputs, values, strict=True)
        )
    # Every part of a tuple is worked out from the old parts, before any is stored.
    merged = reducer.combine([tensor[at] for tensor in nest.outputs], values)
    names = [local(f"{tensor.name}'", tensor.dtype) for tensor in nest.outputs]
    return block(
        [
            *(Let(name, value) for name, value in zip(names, merged, strict=True)),
            *(Store(tensor, at, name) for tensor, name in zip(nest.outputs, names, strict=True)),
        ]
    )
