"""Decodes a product's stored weights: as each tile loads them, or ahead of several tiles."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import BFLOAT16
from tensorkiln.codegen.llvm.arithmetic import native_types
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.stored_forms import sources_of
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.cpu.tiles import store_tile

_CHEAP_REPEATS = 4
"""A trip through the second-level cache costs about as much as this many conversions."""
_STEPS_AT_ONCE = 4
"""Neighbouring steps of a reduction share their bytes and their scales."""


def is_worth_decoding_ahead(problem: Problem, weights: Tensor, tiles: int, fits: bool) -> bool:
    """Says whether so many tiles should share one decoded panel, which `fits` the cache or not."""
    one_instruction = (BFLOAT16, *native_types(problem.target.cpu))
    if all(source.dtype in one_instruction for source in sources_of(weights)):
        return tiles > _CHEAP_REPEATS and fits
    return tiles > 1


def decode_panel(s: Schedule, name: str, loop: str, panels: Layout, lanes: int) -> None:
    """Decodes what an iteration of `loop` reads of packed panels, into scratch."""
    step.compute_at(s, name, loop)
    step.transform_layout(s, name, str(panels))
    roots, (column, _) = s.nest(name).spatial_roots, panels.parts[-1]
    *outer, depth = (roots[axis] for axis in panels.order if axis != column)
    depth, steps = step.split(s, depth, _STEPS_AT_ONCE, "peel")
    arrange(s, name, [*outer, depth, steps, roots[column]])
    store_tile(s, steps, roots[column], lanes)
