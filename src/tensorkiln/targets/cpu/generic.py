"""Schedules any kernel at all: elementwise work, and reductions with what surrounds them.

Cheap stages are inlined. The rest are computed a row (or a vector of columns) at a time inside the
stage that reads them, which makes one pass over memory of a softmax or a normalisation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln import schedule as step
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import ceil_div, product, stride_of
from tensorkiln.ir.layout import Layout
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.access import innermost_axis, offset_of
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.extents import typical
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
    element_cycles,
    has_guard,
    lanes_of,
    map_elements,
    map_inner,
    prepare_reduction,
    share_out,
)
from tensorkiln.targets.cpu.machine import TASK_CYCLES, Machine

_UNTILED_SLOWDOWN = 100
"""Makes it the last resort for an anchor operator."""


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
    head = s.nest(name)
    if head.reducer and not memory_order(s, head):
        map_inner(s, machine, name, prepare_reduction(s, machine, name))
        return []
    if head.reducer:
        earlier = [*earlier, work_stage(s, name)]
    head = s.nest(name)

    def admits(nest: Nest, axes: set[int]) -> bool:
        tasks = typical(product(head.axes[axis].extent for axis in axes))
        is_starved = (
            tasks < machine.cores and _total_cycles(machine, nest) > 4 * machine.task_cycles
        )
        return bool(axes) and (len(axes) == len(memory_order(s, head)) or not is_starved)

    members, shared = family(s, head, earlier, admits)
    if not members:
        map_elements(s, machine, name, threaded=True)
        return []

    order, lanes = memory_order(s, head), lanes_of(machine, head)
    outer = [head.spatial_roots[axis] for axis in order if axis in shared]
    inner = [head.spatial_roots[axis] for axis in order if axis not in shared]
    count = product(head.axes[axis].extent for axis in shared)
    cycles = sum(_total_cycles(machine, s.nest(n)) for n in (name, *members)) / typical(count)
    by_rows = any(reduces_along_memory(s, s.nest(member)) for member in members)
    if order[-1] in shared and (not by_rows or not inner):
        outer[-1], lane = step.split(s, outer[-1], lanes)
        inner.append(lane)
        count, cycles = ceil_div(count, lanes), cycles * lanes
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
        map_inner(s, machine, member, partial)
    return list(members)


def _total_cycles(machine: Machine, nest: Nest) -> float:
    return element_cycles(machine, nest) * typical(product(nest.outputs[0].shape))
