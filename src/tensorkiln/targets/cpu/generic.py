"""Schedules any kernel at all: elementwise work, and reductions with what surrounds them.

Cheap stages are inlined. The rest are computed a row (or a vector of columns) at a time inside the
stage that reads them, which makes one pass over memory of a softmax or a normalisation. A reduction
that is too long for that is a pass of its own, in blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index, ceil_div, product, stride_of
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.normalisation import standardise_by_wide_sums
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.access import innermost_axis, offset_of
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.extents import fewest, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import (
    arrange,
    family,
    inline_cheap_stages,
    memory_order,
    reduces_along_memory,
    work_stage,
)
from tensorkiln.targets.cpu.elements import (
    STRIP_VECTORS,
    element_cycles,
    has_guard,
    lanes_of,
    map_elements,
    map_inner,
    prepare_reduction,
    share_out,
)
from tensorkiln.targets.cpu.long_reductions import (
    has_long_columns,
    is_reduced_in_blocks,
    reduce_in_blocks,
)
from tensorkiln.targets.cpu.machine import TASK_CYCLES, Machine

_UNTILED_SLOWDOWN = 100
"""Makes it the last resort for an anchor operator."""
_LONE_TASKS = 16
"""A row of so many tasks' work is shared out, unless there are sure to be enough rows."""


class Generic(Algorithm):
    name = "generic"

    def applies(self, problem: Problem) -> bool:
        return True

    def natural_layout(self, problem: Problem) -> Layout | None:
        """Picks, of the usual layouts and its operands', the one with the least to gather."""
        expression = problem.workload.reference
        output, operands = (
            expression.outputs[0],
            zip(expression.inputs, problem.input_layouts, strict=True),
        )
        inherited = [(x, layout) for x, layout in operands if not layout.is_row_major(x.shape)]
        transposes = any(each.op.name == "transpose" for each in expression.steps)
        if problem.anchors or output.rank < 3 or not (inherited or transposes):
            return None
        options = [layout for x, layout in inherited if x.shape == output.shape]
        options += [Layout.plain(output.rank), Layout.channels_last(output.rank)]
        s, _ = self.unscheduled(problem)
        inline_cheap_stages(s)
        result = s.nest(s.outputs[0].name)
        best = min(options, key=lambda layout: _gathered_elements(s, result, layout))
        return None if best.is_row_major(output.shape) else best

    def estimate(self, problem: Problem) -> float:
        output = problem.workload.reference.outputs[0]
        size = typical(product(output.shape))
        # Any other layout is one that `natural_layout` has found to be no worse.
        cycles = size * (1 + problem.output_layouts[0].is_row_major(output.shape))
        for anchor in problem.anchors:
            reduced = getattr(anchor.results[0].stage, "reduce_axes", ())
            terms = product((*anchor.results[0].shape, *(axis.extent for axis in reduced)))
            cycles += _UNTILED_SLOWDOWN * (typical(terms) + (1 << 20))
        return cycles

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        steps = problem.workload.reference.steps
        types = {each.results[0].dtype for each in steps if each.op.name == "standardise"}
        return {"standardise": standardise_by_wide_sums} if types == {FLOAT32} else {}

    def default_decisions(self, problem: Problem) -> Decisions:
        return {"task_cycles": TASK_CYCLES}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        if not Machine.of(problem.target).is_threaded:
            return {}
        return {"task_cycles": [TASK_CYCLES * 4**power // 16 for power in range(6)]}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = replace(Machine.of(problem.target), task_cycles=max(decisions["task_cycles"], 4))
        inline_cheap_stages(s)
        waiting = [nest.name for nest in s.nests.values() if not nest.routine]
        while waiting:
            done = _schedule_family(s, machine, waiting.pop(), waiting)
            waiting = [name for name in waiting if name not in done]


def _gathered_elements(s: Schedule, nest: Nest, layout: Layout) -> int:
    """Counts the elements that a stage would read lane by lane, if it wrote in this layout."""
    axis = innermost_axis(layout, nest.outputs[0].shape)
    if axis is None or nest.routine:
        return 0
    strided = (x for x in nest.loads if stride_of(offset_of(s, x), nest.axes[axis]) not in (0, 1))
    return sum(typical(product(load.tensor.shape)) for load in strided)


def _schedule_family(s: Schedule, machine: Machine, name: str, earlier: list[str]) -> list[str]:
    """Schedules a top-level stage, and returns the earlier stages that it took inside."""
    if is_reduced_in_blocks(s, machine, s.nest(name)):
        reduce_in_blocks(s, machine, name)
    head = s.nest(name)
    if head.reducer and not memory_order(s, head):
        map_inner(s, machine, name, prepare_reduction(s, machine, name))
        return []
    own_work = work_stage(s, name) if head.reducer else None
    earlier = [*earlier, own_work] if own_work else earlier
    head = s.nest(name)

    def admits(nest: Nest, axes: set[int]) -> bool:
        if nest.name == own_work:
            return bool(axes)
        order, tasks = memory_order(s, head), product(head.axes[axis].extent for axis in axes)
        if not axes or (order[-1] in axes and has_long_columns(s, machine, nest)):
            return False
        if len(axes) == len(order):
            return not is_reduced_in_blocks(s, machine, nest)
        total = (_total_cycles(machine, nest) + _total_cycles(machine, head)) / machine.task_cycles
        if total > _LONE_TASKS * typical(tasks):
            return fewest(tasks) >= machine.most_cores
        return typical(tasks) >= machine.cores or total <= 4

    members, shared = family(s, head, earlier, admits)
    order, lanes = memory_order(s, head), lanes_of(machine, head)
    reduces = any(s.nest(member).reducer for member in members)
    if members and not reduces and order[-1] in shared and len(shared) < len(order):
        # Only accumulators are worth walking down strips for, against the order of memory.
        members, shared = family(s, head, earlier, admits, within=order[-1])
    if not members:
        map_elements(s, machine, name, threaded=True)
        return []

    outer = [head.spatial_roots[axis] for axis in order if axis in shared]
    inner = [head.spatial_roots[axis] for axis in order if axis not in shared]
    count = product(head.axes[axis].extent for axis in shared)
    cycles = sum(_total_cycles(machine, s.nest(n)) for n in (name, *members)) / typical(count)
    by_rows = any(reduces_along_memory(s, s.nest(member)) for member in members)
    vectors = 1
    if order[-1] in shared and (not by_rows or not inner):
        columns = head.axes[order[-1]].extent
        if reduces and not by_rows:
            vectors = _strip_vectors(machine, columns, count, lanes)
        outer[-1], lane = step.split(s, outer[-1], vectors * lanes)
        inner += step.split(s, lane, lanes) if vectors > 1 else [lane]
        count, cycles = ceil_div(count, vectors * lanes), cycles * vectors * lanes
    else:
        inner[-1:] = step.split(s, inner[-1], lanes)
        length = next(head.axes[a].extent for a in reversed(order) if a not in shared)
        if not isinstance(length, int) or length % lanes or has_guard(head):
            step.partition(s, inner[-2])
    arrange(s, name, outer + inner)
    share_out(s, machine, outer, count, cycles)
    step.vectorise(s, inner[-1])

    home = s.nest(name).loops[-len(inner) - 1]
    for member in members:
        partial = prepare_reduction(s, machine, member)
        step.compute_at(s, member, home)
        if product(s.nest(member).outputs[0].shape) == product(head.axes[a].extent for a in shared):
            step.store_at(s, member, scope="local")
        map_inner(s, machine, member, partial, vectors)
    return list(members)


def _strip_vectors(machine: Machine, columns: Index, count: Index, lanes: int) -> int:
    """Returns the widest strip, in vectors, that divides the columns and leaves cores enough."""
    vectors = STRIP_VECTORS
    while vectors > 1 and (
        columns % (vectors * lanes) != 0 or fewest(count) < vectors * lanes * machine.cores
    ):
        vectors //= 2
    return vectors


def _total_cycles(machine: Machine, nest: Nest) -> float:
    return element_cycles(machine, nest) * typical(product(nest.outputs[0].shape))
