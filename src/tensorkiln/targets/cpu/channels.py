"""Deals with images whose channels are not adjacent, as vectors need them to be."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.ir.index import product
from tensorkiln.ir.layout import Layout
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import (
    channel_block,
    contiguous_axis,
    innermost_axis,
    is_plain_read,
)
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.cpu.elements import map_elements
from tensorkiln.targets.cpu.images import planned_size
from tensorkiln.targets.cpu.machine import STRIDED_CYCLES, Machine


def scatter_cycles(problem: Problem, vector_axis: int) -> float:
    """Estimates what it costs to store vectors along this axis in the output's layout."""
    shape = problem.workload.reference.outputs[0].shape
    is_adjacent = innermost_axis(problem.output_layouts[0], shape) == vector_axis
    return 0 if is_adjacent else STRIDED_CYCLES * planned_size(product(shape), shape)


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
