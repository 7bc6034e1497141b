"""Checks the rules that tie stages together, after every step and by structure alone."""

from __future__ import annotations

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.loops import PARALLEL
from tensorkiln.schedule.state import Fuse, Nest, Schedule


def check_placement(s: Schedule) -> None:
    readers: dict[str, list[Nest]] = {name: [] for name in s.nests}
    producers = {tensor: nest for nest in s.nests.values() for tensor in nest.outputs}
    for nest in s.nests.values():
        for tensor in nest.inputs:
            if tensor in producers:
                readers[producers[tensor].name].append(nest)
    for nest in s.nests.values():
        _check_loops(s, nest)
        _check_readers(s, nest, readers[nest.name])
        if nest.stored_at:
            _check_storage(s, nest, nest.stored_at, readers[nest.name])
        if nest.follows:
            _check_follower(s, nest)
    if any(nest.follows for nest in s.nests.values()):
        top_level_order(s)


def _check_loops(s: Schedule, nest: Nest) -> None:
    around = s.enclosing(nest)
    for loop, kind in nest.kinds.items():
        inside = nest.loops[nest.loops.index(loop) + 1 :]
        if kind.within_lanes and (inside or not nest.kind(nest.loops[-2]).innermost):
            raise ScheduleError(f"{loop} is {kind.name}, so it must stay inside its lanes")
        if kind.innermost and not all(nest.kind(inner).within_lanes for inner in inside):
            raise ScheduleError(f"{loop} is {kind.name}, so it must be the innermost loop")
    if around and (kind := s.owner(around[-1]).kind(around[-1])).holds_nothing:
        raise ScheduleError(f"{around[-1]} is {kind.name}, so it cannot hold {nest.name}")
    if PARALLEL in nest.kinds.values():
        threaded = [loop for loop in around + nest.loops if s.owner(loop).kind(loop) is PARALLEL]
        if len(threaded) > 1:
            raise ScheduleError(f"{' and '.join(threaded)} are both parallel: fuse them instead")
    _check_bindings(s, nest, around)
    if nest.init_loop and not nest.reduce_loops.isdisjoint(nest.loops[: nest.init_position]):
        raise ScheduleError(f"{nest.name} would be initialised again inside its own reduction")
    for ahead in nest.lookaheads:
        if nest.kind(ahead.at).holds_nothing:
            raise ScheduleError(f"{ahead.at} is {nest.kind(ahead.at).name}, and holds no prefetch")
        if ahead.over not in s.down_to(ahead.at):
            raise ScheduleError(f"the prefetch in {ahead.at} is not inside {ahead.over}")


def _check_bindings(s: Schedule, nest: Nest, around: tuple[str, ...]) -> None:
    """Checks how a stage's block and thread loops nest.

    Threads then exchange data only between thread loops, where a barrier is safe.
    """
    own = [kind for kind in map(nest.kind, nest.loops) if kind.isolated or kind.cooperative]
    if twice := [kind.name for kind in own if kind.cooperative and own.count(kind) > 1]:
        raise ScheduleError(f"{nest.name} has two {twice[0]} loops: fuse them instead")
    blocks = sum(kind.isolated for kind in own)
    if any(kind.isolated for kind in own[blocks:]) or (around and blocks):
        raise ScheduleError("blocks must be bound at the top level, and outside the threads")
    if not around:
        return
    host = s.owner(around[-1])
    later = [host.kind(loop) for loop in host.loops[host.loops.index(around[-1]) + 1 :]]
    if any(kind.isolated for kind in later):
        raise ScheduleError(f"{nest.name} must be inside every block loop of {host.name}")
    outside = (s.owner(loop).kind(loop) for loop in around)
    is_in_thread = any(kind.cooperative and not kind.holds_threads for kind in outside)
    if is_in_thread and (own or any(kind.cooperative for kind in later)):
        raise ScheduleError(
            f"{nest.name} must be outside every thread loop, or inside all and with none of its own"
        )


def _is_inside(s: Schedule, nest: Nest, loop: str) -> bool:
    return loop in nest.loops or loop in s.enclosing(nest)


def top_level(s: Schedule, nest: Nest) -> Nest:
    """Returns the stage at the top level that `nest` runs inside, or is."""
    return top_level(s, s.owner(nest.computed_at)) if nest.computed_at else nest


def _check_readers(s: Schedule, nest: Nest, readers: list[Nest]) -> None:
    for reader in readers:
        if nest.computed_at and not nest.follows:
            if not _is_inside(s, reader, nest.computed_at):
                raise ScheduleError(
                    f"{reader.name} reads {nest.name} but runs outside {nest.computed_at}"
                )
        elif top_level(s, reader) is top_level(s, nest) and (nest.follows or not reader.follows):
            raise ScheduleError(f"{reader.name} would read {nest.name} before it is complete")


def _check_storage(s: Schedule, nest: Nest, loop: str, readers: list[Nest]) -> None:
    for user in (nest, *readers):
        if not _is_inside(s, user, loop):
            raise ScheduleError(f"{user.name} uses the buffer of {nest.name} outside {loop}")
    if loop in nest.loops and not all(reader.follows for reader in readers):
        raise ScheduleError(f"only stages that follow {nest.name} can read it inside {loop}")
    around = s.enclosing(nest)
    for inner in around[around.index(loop) + 1 :] if loop in around else ():
        if s.owner(inner).kind(inner).concurrent:
            raise ScheduleError(f"the iterations of {inner} would share one buffer of {nest.name}")


def _check_follower(s: Schedule, nest: Nest) -> None:
    assert nest.computed_at
    loop, host = nest.computed_at, s.owner(nest.computed_at)
    position = host.loops.index(loop)
    if host.computed_at:
        raise ScheduleError(f"{host.name} must be at the top level for {nest.name} to follow it")
    if position >= host.init_position:
        raise ScheduleError(f"{host.name} is still being reduced after an iteration of {loop}")
    followed_axes(nest, host)
    # For each loop, past or present: does one iteration of `loop` fix it, and does it cover it?
    fixed = {name: p <= position for p, name in enumerate(host.loops)}
    covered = {name: not is_fixed for name, is_fixed in fixed.items()}
    for relation in reversed(host.relations):
        if isinstance(relation, Fuse):
            is_box = fixed[relation.fused] or relation.fused in host.reduce_loops
            for part in relation.parts:
                fixed[part], covered[part] = fixed[relation.fused], covered[relation.fused]
        else:
            is_box = fixed[relation.outer] or covered[relation.inner]
            fixed[relation.parent] = fixed[relation.outer] and fixed[relation.inner]
            covered[relation.parent] = covered[relation.outer] and covered[relation.inner]
        if not is_box:
            raise ScheduleError(f"an iteration of {loop} does not complete a box of {host.name}")


def followed_axes(nest: Nest, host: Nest) -> list[int]:
    """Returns, for each axis of a follower, the axis of its host that it runs along."""
    reads = {load.operands for load in nest.loads if load.tensor in host.outputs}
    unused = list(range(len(host.axes)))
    axes = []
    for indices in reads if len(reads) == 1 and len(nest.axes) == len(host.axes) else ():
        for axis in nest.axes:
            same = (
                p for p in unused if (indices[p], host.axes[p].extent) == (axis.value, axis.extent)
            )
            if (position := next(same, None)) is not None:
                unused.remove(position)
                axes.append(position)
    if not reads or len(axes) != len(nest.axes) or unused:
        raise ScheduleError(f"{nest.name} must read each element of {host.name} at its own axes")
    return axes


def top_level_order(s: Schedule) -> list[Nest]:
    """Lists the top-level stages, each after those that it, or anything inside it, reads."""
    needs: dict[str, set[str]] = {n.name: set() for n in s.nests.values() if not n.computed_at}
    for nest in s.nests.values():
        for producer in filter(None, map(s.producer, nest.inputs)):
            needs[top_level(s, nest).name].add(top_level(s, producer).name)
    order: list[str] = []
    while len(order) < len(needs):
        ready = [n for n, needed in needs.items() if n not in order and needed <= {n, *order}]
        if not ready:
            waiting = " and ".join(name for name in needs if name not in order)
            raise ScheduleError(f"{waiting} would wait for each other")
        order.append(ready[0])
    return [s.nests[name] for name in order]
