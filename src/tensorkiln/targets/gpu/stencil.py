"""Computes depthwise convolution and pooling, a strip of results in each thread's registers.

The windows of a strip overlap, so it loads each element of the image, and each weight, once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Shape, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import LOCAL
from tensorkiln.ir.tensor import Tensor, compute, stages_of
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but, memory_order
from tensorkiln.targets.gpu.generic import (
    block_sizes,
    inherited_layout,
    layout_penalty,
    one_per_thread,
)
from tensorkiln.targets.gpu.limits import Gpu

_STRIPS = (1, 2, 4, 7, 8)
_MOST_UNROLLED_TAPS = 49
_MOST_PATCH = 64
_THREADS_PER_PROCESSOR = 256


def _window(problem: Problem) -> Shape:
    anchor = problem.anchors[0]
    return tuple(anchor.attributes.get("size") or anchor.operands[1].shape[2:])


class GpuStencil(Algorithm):
    name = "gpu_stencil"

    def applies(self, problem: Problem) -> bool:
        if problem.has_anchors("conv") or problem.has_anchors("integer_conv"):
            return problem.anchors[0].operands[1].shape[1] == 1 and has_work(problem)
        return problem.has_anchors("pool") and has_work(problem)

    def estimate(self, problem: Problem) -> float:
        return typical(product(problem.anchors[0].results[0].shape)) * layout_penalty(problem)

    def natural_layout(self, problem: Problem) -> Layout | None:
        return inherited_layout(problem)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        op = problem.anchors[0].op

        def staged(*operands: Tensor, **attributes: object) -> Tensor:
            sums = op.compute(*operands, **attributes)
            assert isinstance(sums, Tensor)
            return compute("stencil", sums.shape, lambda i: sums[i])

        return {op.name: staged}

    def default_decisions(self, problem: Problem) -> Decisions:
        gpu, size = Gpu.of(problem.target), typical(product(problem.anchors[0].results[0].shape))
        strip = 4 if size >= 4 * _THREADS_PER_PROCESSOR * gpu.processors else 2
        return {"strip": strip, "threads": min(128, block_sizes(gpu)[-1])}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        return {"strip": _STRIPS, "threads": block_sizes(Gpu.of(problem.target))}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        anchor, result, strip = (
            expression.anchors[0],
            expression.outputs[0].name,
            decisions["strip"],
        )
        sums = stages_of(anchor.results)[-2]
        image, window = sums.inputs[0], _window(problem)
        taps, along = product(window), 2
        steps = zip(window, anchor.attributes["dilations"], strict=True)
        spans = [(size - 1) * dilation + 1 for size, dilation in steps]
        patch = product([spans[0] + (strip - 1) * anchor.attributes["strides"][0], *spans[1:]])
        is_unrolled = isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS
        # Where a compiler sees every tap it merges plain loads itself, but not guarded ones.
        is_held = is_unrolled and typical(patch) <= _MOST_PATCH and image.name in s.nests
        inline_all_but(s, [image.name] * is_held)

        nest = s.nest(result)
        loops = {axis: nest.spatial_roots[axis] for axis in (*memory_order(s, nest), along)}
        loops[along], within = step.split(s, loops[along], strip)
        arrange(s, result, [*loops.values(), within])
        thread = one_per_thread(s, list(loops.values()), decisions["threads"])
        step.unroll(s, within)
        for name in (sums.name, *[image.name] * is_held):
            step.compute_at(s, name, thread)
            step.store_at(s, name, scope=LOCAL.name)
        inner = s.nest(sums.name)
        arrange(s, sums.name, [*inner.reduce_roots, inner.spatial_roots[along]])
        unrolled = [inner.spatial_roots[along], *inner.reduce_roots * is_unrolled]
        for loop in (*unrolled, *(s.nest(image.name).spatial_roots[along:] if is_held else ())):
            step.unroll(s, loop)
