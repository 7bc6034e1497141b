"""Schedules one stage with no reuse to exploit: vectors along memory, and threads outside."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.codegen.llvm.braiding import STRANDS
from tensorkiln.codegen.vector_math import FLOAT32_FUNCTIONS
from tensorkiln.ir.expr import Call, Guard
from tensorkiln.ir.index import Index, Var, ceil_div, product, stride_of
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import walk
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.access import contiguous_axis, continues, offset_of
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.stages import arrange, memory_order, reduces_along_memory
from tensorkiln.targets.cpu.machine import Machine

_REDUCTION_VECTORS = 2
"""Independent chains that a long reduction is cut into, to hide the latency of each step."""
STRIP_VECTORS = 4
"""A reduction across rows has its chains side by side, in a strip of up to so many vectors."""


def lanes_of(machine: Machine, nest: Nest) -> int:
    return min(machine.lanes(tensor.dtype) for tensor in nest.outputs)


def element_cycles(machine: Machine, nest: Nest) -> float:
    """Estimates the cycles for each element of the stage's result."""
    terms = typical(product(axis.extent for axis in nest.reduce_axes))
    return terms * (2 + sum(1 for _ in walk(nest.values)) / 2) / lanes_of(machine, nest)


def share_out(
    s: Schedule, machine: Machine, loops: Sequence[str], count: Index, cycles: float
) -> None:
    """Runs `count` iterations of these adjacent loops on threads, if that may be worth it."""
    is_small = isinstance(count, int) and count * cycles < 2 * machine.task_cycles
    if not loops or not machine.is_threaded or is_small:
        return
    loop, batch = step.fuse(s, loops), int(machine.task_cycles / 4 / cycles)
    step.parallel(s, step.split(s, loop, batch)[0] if batch > 1 else loop)


def map_elements(s: Schedule, machine: Machine, name: str, threaded: bool) -> None:
    """Schedules a stage without a reduction. Axes are merged only where it is computed whole."""
    nest = s.nest(name)
    order, lanes = memory_order(s, nest), lanes_of(machine, nest)
    if not order:
        return
    axes = [nest.axes[axis] for axis in order]
    across = contiguous_axis(s, nest)
    if across in axes[:-1] and _is_transpose(s, nest, axes[-1], lanes):
        _map_transpose(s, machine, name, nest.axes.index(across), threaded)
        return
    loops = [nest.spatial_roots[axis] for axis in order]
    arrange(s, name, loops)
    run = 1
    while not nest.computed_at and run < len(axes) and continues(s, nest, *axes[-run - 1 :][:2]):
        run += 1
    length, count = (product(axis.extent for axis in part) for part in (axes[-run:], axes[:-run]))
    width = lanes * (STRANDS if _is_worth_braiding(nest, length, lanes) else 1)
    row, lane = step.split(s, step.fuse(s, loops[-run:]), width)
    outer, cycles = loops[:-run], typical(length) * element_cycles(machine, nest)
    if threaded and (cycles > machine.task_cycles or (not outer and not isinstance(length, int))):
        steps = max(int(machine.task_cycles / 4 / element_cycles(machine, nest)) // width, 1)
        piece, row = step.split(s, row, steps)
        outer, count, cycles = (
            [*outer, piece],
            count * ceil_div(length, steps * width),
            machine.task_cycles / 4,
        )
    if threaded:
        share_out(s, machine, outer, count, cycles)
    if _has_edges(nest, length, width):
        step.partition(s, row)
    if width > lanes:
        strand, lane = step.split(s, lane, lanes)
        step.unroll(s, strand)
    step.vectorise(s, lane)


def _is_worth_braiding(nest: Nest, length: Index, lanes: int) -> bool:
    """Says whether a row has several vectors of a long function. An open one's tail would grow."""
    if not isinstance(length, int) or length < STRANDS * lanes or has_guard(nest):
        return False
    calls = (term for term in walk(nest.values) if isinstance(term, Call))
    return any(term.op in FLOAT32_FUNCTIONS and term.dtype is FLOAT32 for term in calls)


def _is_transpose(s: Schedule, nest: Nest, along: Var, lanes: int) -> bool:
    """Says whether most of what the stage reads would have to be gathered along this axis."""
    sizes = {True: 0, False: 0}
    for load in nest.loads:
        is_gathered = stride_of(offset_of(s, load), along) not in (0, 1)
        sizes[is_gathered] += typical(product(load.tensor.shape))
    return sizes[True] > sizes[False] and typical(along.extent) * 4 >= lanes


def _map_transpose(s: Schedule, machine: Machine, name: str, across: int, threaded: bool) -> None:
    """Works out a square along the axis that is read, and turns it over in registers."""
    square = step.cache_write(s, name)
    nest, lanes = s.nest(name), lanes_of(machine, s.nest(name))
    *others, along = memory_order(s, nest)
    loops = {axis: nest.spatial_roots[axis] for axis in others}
    is_fixed = all(isinstance(nest.axes[axis].extent, int) for axis in (across, along))
    loops[across], line = step.split(s, loops[across], lanes, "peel" if is_fixed else "guard")
    squares, lane = step.split(s, nest.spatial_roots[along], lanes)
    arrange(s, name, [*loops.values(), squares, line, lane])
    if threaded:
        count = product(nest.axes[axis].extent for axis in others if axis != across)
        cycles = (
            typical(nest.axes[along].extent)
            * lanes
            * (0.5 + element_cycles(machine, s.nest(square)))
        )
        share_out(
            s,
            machine,
            list(loops.values()),
            count * ceil_div(nest.axes[across].extent, lanes),
            cycles,
        )
    step.partition(s, squares)
    step.unroll(s, line)
    step.vectorise(s, lane)

    step.compute_at(s, square, squares)
    layout = Layout.plain(len(nest.axes)).blocked(along, lanes).blocked(across, lanes)
    step.transform_layout(s, square, str(layout))
    step.store_at(s, square, scope="local")
    line, lane = (s.nest(square).spatial_roots[axis] for axis in (along, across))
    arrange(s, square, [line, lane])
    step.unroll(s, line)
    step.vectorise(s, lane)


def _has_edges(nest: Nest, length: object, lanes: int) -> bool:
    is_ragged = not isinstance(length, int) or (length > lanes and length % lanes != 0)
    return is_ragged or has_guard(nest)


def has_guard(nest: Nest) -> bool:
    return any(isinstance(term, Guard) for term in walk(nest.values))


def reduction_order(s: Schedule, nest: Nest) -> list[str]:
    """Lists a stage's reduction loops, outermost in the memory of its largest operand first."""
    if len(nest.reduce_axes) < 2 or not nest.loads:
        return list(nest.reduce_roots)
    largest = max(nest.loads, key=lambda load: typical(product(load.tensor.shape)))
    strides = [stride_of(offset_of(s, largest), axis) for axis in nest.reduce_axes]
    sizes = {
        x: typical(n) for x, n in zip(nest.reduce_roots, strides, strict=True) if n is not None
    }
    is_known = len(sizes) == len(strides)
    return sorted(nest.reduce_roots, key=lambda loop: -sizes[loop] if is_known else 0)


def prepare_reduction(s: Schedule, machine: Machine, name: str) -> str | None:
    """Splits off the lanes of a reduction that runs along memory. Call it before placing it."""
    nest = s.nest(name)
    if not nest.reducer or not reduces_along_memory(s, nest):
        return None
    axis, lanes = contiguous_axis(s, nest), lanes_of(machine, nest)
    assert axis is not None
    is_long = isinstance(axis.extent, int) and axis.extent >= 4 * _REDUCTION_VECTORS * lanes
    width = lanes * (_REDUCTION_VECTORS if is_long else 1)
    return step.split_reduction(s, f"{name}/{axis.name}", width, keep="inner")


def map_inner(
    s: Schedule, machine: Machine, name: str, partial: str | None, vectors: int = 1
) -> None:
    """Schedules a stage inside another's loop. `partial` is what `prepare_reduction` returned.

    A reduction across rows takes so many `vectors` of columns at a time.
    """
    nest = s.nest(name)
    if not nest.reducer:
        map_elements(s, machine, name, threaded=False)
        return
    loops = [nest.spatial_roots[axis] for axis in memory_order(s, nest)]
    if partial is None:
        if loops:
            row, lane = step.split(s, loops.pop(), vectors * lanes_of(machine, nest))
            arrange(s, name, [*loops, row, *reduction_order(s, nest), lane])
            step.vectorise(s, lane)
        return
    if home := (nest.spatial_roots[-1] if nest.axes else nest.computed_at):
        step.compute_at(s, partial, home)
        step.store_at(s, partial, scope="local")
    lanes_nest = s.nest(partial)
    lane = lanes_nest.spatial_roots[-1]
    arrange(s, partial, [*reduction_order(s, lanes_nest), lane])
    if lanes_nest.limits:
        steps = next(k for k in lanes_nest.reduce_axes if k.name == nest.reduce_axes[0].name)
        step.partition(s, f"{partial}/{steps.name}")
    step.vectorise(s, lane)
    if nest.reducer.op:
        step.vectorise(s, nest.reduce_roots[0])
