"""Schedules a long reduction with few results as blocks, which threads read in memory's order."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.ir.expr import Guard
from tensorkiln.ir.index import Var, product
from tensorkiln.ir.node import walk
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.access import contiguous_axis
from tensorkiln.targets.common.extents import fewest, parts, typical
from tensorkiln.targets.common.stages import (
    arrange,
    is_repeated,
    lay_out_like_operands,
    reduces_along_memory,
)
from tensorkiln.targets.cpu.elements import (
    STRIP_VECTORS,
    element_cycles,
    lanes_of,
    map_inner,
    prepare_reduction,
    reduction_order,
)
from tensorkiln.targets.cpu.machine import Machine

_SHORT_ROWS = 256
_LEAST_BLOCK_ROWS, _OPEN_BLOCK_ROWS = 64, 128
"""Each block leaves a row of partial results, which is then read again."""
_BLOCKS_FOR_EACH_CORE, _ENOUGH_BLOCKS = 4, 16
_MOST_COLUMNS = 512
"""A task's accumulators stay in the first-level cache."""
_ROWS_AT_ONCE = 4
"""So many terms join an accumulator between its load and its store."""


def has_long_columns(s: Schedule, machine: Machine, nest: Nest) -> bool:
    """Says whether a reduction across rows is too long to walk down a strip of columns at a time.

    A strip would then leave the cache, or there would be too few for the cores.
    """
    if not nest.reducer or contiguous_axis(s, nest) not in nest.axes:
        return False
    # Where every operand is broadcast, the blocks' results could be far larger than the operands.
    if all(is_repeated(nest, load) for load in nest.loads):
        return False
    if _is_banded(nest):
        return False
    rows = product(axis.extent for axis in nest.reduce_axes)
    if not isinstance(rows, int):
        return True
    strips = fewest(product(nest.outputs[0].shape)) / (STRIP_VECTORS * lanes_of(machine, nest))
    is_cached = rows * STRIP_VECTORS * machine.vector_bytes <= machine.block_bytes
    return rows > _SHORT_ROWS and (strips < machine.most_cores or not is_cached)


def _is_banded(nest: Nest) -> bool:
    """Says whether each result takes only some of the rows, as with overlapping windows."""
    tests = (term.operands[0].variables for term in walk(nest.values) if isinstance(term, Guard))
    return any(not (x.isdisjoint(nest.axes) or x.isdisjoint(nest.reduce_axes)) for x in tests)


def is_reduced_in_blocks(s: Schedule, machine: Machine, nest: Nest) -> bool:
    """Says whether a top-level reduction should be cut, before anything else is done to it."""
    if not nest.reducer or nest.limits or nest.part_axes:
        return False
    if not reduces_along_memory(s, nest):
        return has_long_columns(s, machine, nest)
    is_long = element_cycles(machine, nest) * len(nest.outputs) > machine.task_cycles
    return (
        machine.is_threaded and is_long and fewest(product(nest.outputs[0].shape)) < machine.cores
    )


def reduce_in_blocks(s: Schedule, machine: Machine, name: str) -> None:
    """Adds and schedules a stage that reduces each block. `name` is left to merge their results."""
    if reduces_along_memory(s, s.nest(name)):
        _reduce_runs(s, machine, name)
    else:
        _reduce_rows(s, machine, name)


def _block_axis(s: Schedule, nest: Nest) -> Var:
    """Returns the outermost reduction axis that makes enough blocks, or else the longest."""
    by_loop = dict(zip(nest.reduce_roots, nest.reduce_axes, strict=True))
    axes = [by_loop[loop] for loop in reduction_order(s, nest)]
    is_whole = product(nest.outputs[0].shape) == 1
    if is_whole and len(axes) > 2 and not isinstance(axes[0].extent, int):
        del axes[0]  # It is a batch, which is often 1.
    return max(axes, key=lambda axis: min(typical(axis.extent), _ENOUGH_BLOCKS))


def _share(s: Schedule, machine: Machine, loops: list[str]) -> str:
    task = step.fuse(s, loops)
    if machine.is_threaded:
        step.parallel(s, task)
    return task


def _reduce_runs(s: Schedule, machine: Machine, name: str) -> None:
    nest = s.nest(name)
    axis = _block_axis(s, nest)
    cycles = element_cycles(machine, nest) * len(nest.outputs) / typical(axis.extent)
    whole = STRIP_VECTORS * lanes_of(machine, nest) if axis is contiguous_axis(s, nest) else 1
    size = max(parts(int(machine.task_cycles / 2 / cycles), whole), 2) * whole
    blocks = step.split_reduction(s, f"{name}/{axis.name}", size, keep="outer")
    work = step.cache_write(s, blocks)
    lanes = prepare_reduction(s, machine, work)
    step.compute_at(s, work, _share(s, machine, list(s.nest(blocks).spatial_roots)))
    step.store_at(s, work, scope="local")
    map_inner(s, machine, work, lanes)


def _reduce_rows(s: Schedule, machine: Machine, name: str) -> None:
    nest, rows = s.nest(name), _OPEN_BLOCK_ROWS
    axis = _block_axis(s, nest)
    terms = typical(product(other.extent for other in nest.reduce_axes if other is not axis))
    column, lanes = contiguous_axis(s, nest), lanes_of(machine, nest)
    assert column is not None
    if isinstance(axis.extent, int):
        row_cycles = element_cycles(machine, nest) / typical(axis.extent * terms)
        row_cycles *= min(typical(column.extent), _MOST_COLUMNS)
        shares = _BLOCKS_FOR_EACH_CORE * machine.most_cores
        least = max(_LEAST_BLOCK_ROWS, int(machine.task_cycles / 4 / row_cycles))
        rows = max(least, axis.extent * terms // shares)
    size = parts(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE if terms == 1 else max(rows // terms, 2)
    blocks = step.split_reduction(s, f"{name}/{axis.name}", size, keep="outer")
    lay_out_like_operands(s, blocks)
    work = step.cache_write(s, blocks)

    position = nest.axes.index(column)
    others = list(s.nest(blocks).spatial_roots)
    chunk, columns = step.split(s, others.pop(position), _MOST_COLUMNS)
    vector, lane = step.split(s, columns, lanes)
    arrange(s, blocks, [*others, chunk, vector, lane])
    step.vectorise(s, lane)
    step.transform_layout(s, work, str(s.layout(s.nest(blocks).outputs[0])))
    step.compute_at(s, work, _share(s, machine, [*others, chunk]))
    step.store_at(s, work, scope="local")

    *outer, innermost = reduction_order(s, s.nest(work))
    group, row = step.split(s, innermost, _ROWS_AT_ONCE)
    vector, lane = step.split(s, s.nest(work).spatial_roots[position], lanes)
    arrange(s, work, [*outer, group, vector, row, lane])
    step.partition(s, group)
    if column.extent % lanes != 0:
        step.partition(s, vector)
    step.unroll(s, row)
    step.vectorise(s, lane)
