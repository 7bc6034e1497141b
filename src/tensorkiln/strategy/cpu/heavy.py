"""What the algorithms for heavy operators share."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.ir.index import product
from tensorkiln.ir.layout import Layout
from tensorkiln.schedule import Schedule
from tensorkiln.strategy.cpu.access import (
    channel_block,
    contiguous_axis,
    innermost_axis,
    is_plain_read,
)
from tensorkiln.strategy.cpu.elements import (
    inline_all_but,
    map_elements,
)
from tensorkiln.strategy.cpu.machine import (
    STRIDED_CYCLES,
    Machine,
    typical,
)
from tensorkiln.strategy.problem import Problem


def has_work(problem: Problem) -> bool:
    """Whether no operand or result of a heavy operator is known to be empty or to go unread."""
    if any(0 in x.shape for each in problem.heavy for x in each.operands + each.results):
        return False
    if not any(
        each.op.name in ("select", "and", "or") for each in problem.workload.reference.steps
    ):
        return True
    # A choice whose condition turns out to be constant drops its other side on inlining.
    expression = problem.workload.express()
    s = Schedule(expression.inputs, expression.outputs)
    results = [each.results[0].name for each in expression.heavy]
    inline_all_but(s, results)
    return all(name in s.nests for name in results)


def scatter_cycles(problem: Problem, vector_axis: int) -> float:
    """What it costs to store vectors along this axis in the output's layout."""
    shape = problem.workload.reference.outputs[0].shape
    is_adjacent = innermost_axis(problem.output_layouts[0], shape) == vector_axis
    return 0 if is_adjacent else STRIDED_CYCLES * typical(product(shape))


def stage_channels_last(s: Schedule, machine: Machine, image: str, run: int | None = None) -> None:
    """Inlines the copy of an image if its channels are adjacent already, and else makes them so.

    A reader that takes `run` channels at a time needs only so many to be adjacent.
    """
    nest = s.nest(image)
    is_last = is_plain_read(s, nest, nest.axes) and contiguous_axis(s, nest) is nest.axes[1]
    if is_last or (run and (channel_block(s, nest) or 1) % run == 0):
        step.inline(s, image)
    else:
        step.transform_layout(s, image, str(Layout.channels_last(len(nest.axes))))
        map_elements(s, machine, image, threaded=True)
