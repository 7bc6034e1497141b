"""Computes pooling and depthwise convolution, with vectors along channels and tiles along a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index, Shape, ceil_div, high, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor, compute
from tensorkiln.ops import window
from tensorkiln.ops.quantised import integer_conv
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import channel_block, contiguous_axis
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.constants import pack_constant
from tensorkiln.targets.common.extents import fewest, parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.channels import scatter_cycles, stage_channels_last
from tensorkiln.targets.cpu.elements import map_elements, share_out
from tensorkiln.targets.cpu.images import planned_size
from tensorkiln.targets.cpu.machine import TASK_CYCLES, Machine, even_size
from tensorkiln.targets.cpu.sharing import fastest, finish_cycles, smaller_blocks

_LONGEST_UNROLLED_ROW = 7
_CYCLES_OVER_ESTIMATE = 4
"""The estimate counts only the multiplications. Loads and stores take far longer."""


def staged(compute_sums: Compute) -> Compute:
    """Wraps an operator's own expression in stages that copy its operands and its result."""

    def define(x: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
        image = compute("image", x.shape, lambda i: x[i])
        taps = [compute("taps", w.shape, w.__getitem__) for w in others[:1]]
        sums = compute_sums(image, *taps, *others[1:], **attributes)
        assert isinstance(sums, Tensor)
        return compute("stencil", sums.shape, lambda i: sums[i])

    return define


def tile_pixels(width: Index) -> int:
    """Returns the pixels of a row to compute at once. Each tail of an open width is more code."""
    return even_size(width, 8) if isinstance(width, int) else 4


class Stencil(Algorithm):
    name = "stencil"

    def applies(self, problem: Problem) -> bool:
        if problem.has_anchors("conv") or problem.has_anchors("integer_conv"):
            (_, w, *_), groups = (
                problem.anchors[0].operands,
                problem.anchors[0].attributes["groups"],
            )
            return w.shape[:2] == (groups, 1) and has_work(problem)
        return problem.has_anchors("pool") and has_work(problem)

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(problem.anchors[0].results[0].rank)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {op.name: staged(op.compute) for op in (window.conv, window.pool, integer_conv)}

    def _window(self, problem: Problem) -> Shape:
        anchor = problem.anchors[0]
        size: Shape = anchor.attributes.get("size") or anchor.operands[1].shape[2:]
        return size

    def _reads_once(self, problem: Problem) -> bool:
        """Says whether windows do not overlap, so that what feeds them need not be stored."""
        axes = zip(self._window(problem), problem.anchors[0].attributes["strides"], strict=True)
        return all(high(size) <= stride for size, stride in axes)

    def estimate(self, problem: Problem) -> float:
        result = problem.anchors[0].results[0]
        vectors = parts(typical(result.shape[1]), Machine.of(problem.target).lanes(result.dtype))
        terms = product((result.shape[0], *result.shape[2:], *self._window(problem)))
        return vectors * planned_size(terms, result.shape) / 2 + scatter_cycles(problem, 1)

    def default_decisions(self, problem: Problem) -> Decisions:
        return {
            "tile_pixels": tile_pixels(problem.anchors[0].results[0].shape[-1]),
            "task_cycles": TASK_CYCLES,
            "task_vectors": self._task_vectors(problem),
        }

    def _task_vectors(self, problem: Problem) -> int:
        """Divides the channels of a row among tasks, if the rows are few. 0 stands for all."""
        machine, result = Machine.of(problem.target), problem.anchors[0].results[0]
        vectors = parts(typical(result.shape[1]), machine.lanes(result.dtype))
        rows = fewest(result.shape[0]) * planned_size(product(result.shape[2:-1]), result.shape)
        total = (
            _CYCLES_OVER_ESTIMATE
            * self.estimate(problem)
            / planned_size(result.shape[0], result.shape)
            * fewest(result.shape[0])
        )

        def cycles(own: int, cores: int) -> float:
            tasks = rows * parts(vectors, own)
            # Short runs of channels are slower to fetch.
            slowed = total * (1 + 0.25 / own)
            return finish_cycles(tasks, slowed * own / vectors / rows, slowed, cores)

        best = fastest(machine, smaller_blocks(vectors, vectors, machine.most_cores), cycles)
        return 0 if best == vectors or result.rank < 4 else best

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, result = Machine.of(problem.target), problem.anchors[0].results[0]
        width, vectors = result.shape[-1], parts(size(result.shape[1]), machine.lanes(result.dtype))
        return {
            "task_vectors": (0, *spaces.block_sizes(vectors)[:-1]) if result.rank >= 4 else (0,),
            "tile_pixels": spaces.tile_heights(machine, width, size)[:16],
            "task_cycles": [TASK_CYCLES * 4**power // 16 for power in range(5)],
        }

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = replace(Machine.of(problem.target), task_cycles=max(decisions["task_cycles"], 4))
        (anchor,) = expression.anchors
        shape = anchor.results[0].shape
        lanes = machine.lanes(anchor.results[0].dtype)
        sums = s.nest(anchor.results[0].name).inputs[0]
        image = s.readers(anchor.operands[0])[0].name
        copies = {}
        for taps in s.nest(sums.name).inputs[1:]:
            copies[taps.name] = Layout.plain(taps.rank).blocked(0, lanes)
            if s.is_constant(taps) and pack_constant(s, taps, copies[taps.name]):
                del copies[taps.name]
        inline_all_but(s, [image, *copies])
        block = channel_block(s, s.nest(image))
        nest = s.nest(image)
        if self._reads_once(problem) and contiguous_axis(s, nest) is nest.axes[1]:
            step.inline(s, image)
        else:
            stage_channels_last(s, machine, image, lanes)
        for name, layout in copies.items():
            step.transform_layout(s, name, str(layout))
            map_elements(s, machine, name, threaded=True)

        result = expression.outputs[0].name
        batch, channels, *rows, row = s.nest(result).loops
        vectors, lane = step.split(s, channels, lanes)
        tiles, pixel = step.split(s, row, decisions["tile_pixels"], "peel")
        outer, inner = ([batch, *rows], [tiles, vectors]) if rows else ([batch, tiles], [vectors])
        count = product((shape[0], *shape[2:-1])) * (1 if rows else ceil_div(shape[-1], 8))
        if block and block % lanes == 0:  # Each block of channels is an image of its own.
            blocks, vectors = step.split(s, vectors, block // lanes)
            outer, inner = [batch, blocks, *outer[1:]], [*inner[:-1], vectors]
            count *= ceil_div(shape[1], block)
        elif own := decisions["task_vectors"]:
            runs, vectors = step.split(s, vectors, own)
            outer, inner = [*outer, runs], [*inner[:-1], vectors]
            count *= ceil_div(shape[1], own * lanes)
        arrange(s, result, [*outer, *inner, pixel, lane])
        cycles = _CYCLES_OVER_ESTIMATE * self.estimate(problem) / planned_size(count, shape)
        share_out(s, machine, outer, count, cycles)
        step.partition(s, inner[0])
        step.unroll(s, pixel)
        step.vectorise(s, lane)
        accumulate_window(s, sums.name, vectors, lanes)


def accumulate_window(s: Schedule, sums: str, loop: str, lanes: int) -> None:
    """Computes one vector of channels, for a few pixels of a row, in registers."""
    nest = s.nest(sums)
    step.compute_at(s, sums, loop)
    step.transform_layout(s, sums, str(Layout.plain(len(nest.axes)).blocked(1, lanes)))
    step.store_at(s, sums, scope="local")
    arrange(s, sums, [*nest.reduce_roots, nest.spatial_roots[-1], nest.spatial_roots[1]])
    if high(nest.reduce_axes[-1].extent) <= _LONGEST_UNROLLED_ROW:
        step.unroll(s, nest.reduce_roots[-1])
    step.unroll(s, nest.spatial_roots[-1])
    step.vectorise(s, nest.spatial_roots[1])
