"""Offers matrix products and direct convolutions in 16-bit integers, for `-precision=fast`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.index import Index, Shape, product, ravel, unravel
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.ops.rounding import (
    COLUMN_CODES,
    ROW_CODES,
    ROW_SCALES,
    Chunks,
    rounded_columns,
    rounded_rows,
    rounded_sums,
)
from tensorkiln.ops.window import Window
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import contiguous_axis, is_plain_read
from tensorkiln.targets.common.algorithm import Decisions
from tensorkiln.targets.common.constants import stored_size
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import inline_all_but
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.channels import scatter_cycles
from tensorkiln.targets.cpu.contraction import Contraction
from tensorkiln.targets.cpu.direct_conv import DirectConv
from tensorkiln.targets.cpu.elements import map_elements, share_out
from tensorkiln.targets.cpu.gemm import Gemm
from tensorkiln.targets.cpu.machine import Machine, overlapped
from tensorkiln.targets.cpu.product_caching import Sizes
from tensorkiln.targets.cpu.rounded_steps import (
    accumulate_chunks,
    may_round,
    pack_columns,
    reduction_steps,
    rounded_arithmetic,
    rounding_cycles,
    schedule_rounding,
    weight_cycles,
)
from tensorkiln.targets.cpu.tiles import prefetch_results

_ROWS = "rows"
"""Names the stage that copies the left operand, with the axis that is rounded as its last."""


class RoundedContraction(Contraction):
    """Tiles a product as its float32 twin does, and rounds the rows that each task reads."""

    @abstractmethod
    def chunks(self, problem: Problem) -> Chunks: ...

    @abstractmethod
    def column_axis(self, problem: Problem) -> int:
        """Returns the axis of the rounded weights that is cut into panels."""

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return rounded_arithmetic(problem)

    def decodes(self, problem: Problem) -> bool:
        return False

    def estimate(self, problem: Problem) -> float:
        sizes, chunks = self.sizes(problem), self.chunks(problem)
        taps = typical(sizes.depth) // chunks.depth
        steps = taps * reduction_steps(self.arithmetic(problem), chunks)
        # Its float32 twin reads at least as many bytes, so it must not seem to wait less for them.
        stored = stored_size(problem.workload, problem.anchors[0].operands[1])
        machine = Machine.of(problem.target)
        each = min(weight_cycles(machine), stored / machine.streaming_rate)
        streaming = typical(sizes.depth * sizes.columns) * each
        rows = sizes.planned(sizes.batch * sizes.rows * sizes.row_elements) / chunks.depth
        rows *= not problem.has_anchors("rounded_matmul")
        return (
            overlapped(self.sweep_cycles(problem) * steps, streaming)
            + rows * rounding_cycles(machine, chunks)
            + scatter_cycles(problem, sizes.column_axis)
        )

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine = Machine.of(problem.target)
        lanes, dot = machine.lanes(FLOAT32), self.arithmetic(problem).dot
        pack_columns(s, self.column_axis(problem), decisions["tile_vectors"] * lanes)
        inline_all_but(s, [_ROWS, ROW_SCALES, ROW_CODES])
        loops = self.tile_result(s, expression, problem, decisions, lanes)
        depth = accumulate_chunks(s, loops.tiles, lanes, decisions["unroll"], dot)
        if decisions["prefetch"]:
            step.prefetch(s, COLUMN_CODES, loops.panel, depth, decisions["prefetch"])
        if decisions["prefetch_next"]:
            step.prefetch_beyond(s, COLUMN_CODES, loops.task, depth, machine.next_weight_bytes)
        if decisions["prefetch_results"]:
            prefetch_results(s, expression.outputs[0], loops.tiles, depth)

        rows = s.nest(_ROWS)
        is_adjacent = contiguous_axis(s, rows) is rows.axes[-1]
        if is_adjacent and is_plain_read(s, rows, rows.axes[-1:]):
            step.inline(s, _ROWS)
        home = loops.row_task
        if ROW_CODES in s.nests:
            if home:
                step.compute_at(s, ROW_CODES, home)
            *outer, chunk = schedule_rounding(s, machine)
            if not home:
                count = product(s.tensor(ROW_CODES).shape[:-2])
                share_out(s, machine, outer, count, rounding_cycles(machine, self.chunks(problem)))
            home = chunk if is_adjacent else home
        if _ROWS in s.nests:
            if home:
                step.compute_at(s, _ROWS, home)
            step.transform_layout(s, _ROWS, str(Layout.plain(len(rows.axes))))
            map_elements(s, machine, _ROWS, threaded=home is None)


class RoundedGemm(RoundedContraction, Gemm):
    name = "gemm_int16"

    def applies(self, problem: Problem) -> bool:
        is_product = problem.has_anchors("matmul") or problem.has_anchors("rounded_matmul")
        return is_product and may_round(problem) and has_work(problem)

    def chunks(self, problem: Problem) -> Chunks:
        return Chunks.of(problem.anchors[0].operands[1].shape[-2])

    def column_axis(self, problem: Problem) -> int:
        return problem.anchors[0].operands[1].rank - 2

    def sizes(self, problem: Problem) -> Sizes:
        chunks = self.chunks(problem)
        sizes = replace(super().sizes(problem), depth=chunks.depth, row_elements=chunks.depth)
        return replace(sizes, inner_depth=chunks.length, has_even_rows=True)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        (anchor,) = problem.anchors
        multiply = partial(
            _rounded_matmul,
            shape=anchor.results[0].shape,
            flatten=self.flattens(problem),
            is_rounded=anchor.op.name == "rounded_matmul",
        )
        return {anchor.op.name: multiply}


def _rounded_matmul(
    a: Tensor, b: Tensor, *, shape: Shape, flatten: bool, is_rounded: bool
) -> Tensor:
    """Rounds `b`, and `a` unless it `is_rounded`. With `flatten`, all rows of `a` are one axis."""
    batch, (depth, width) = b.shape[:-2], b.shape[-2:]
    columns = rounded_columns((*batch, width, depth), lambda i: b[(*i[:-2], i[-1], i[-2])])
    outer, inner = (a.shape[:-2], a.shape[-2:]) if is_rounded else (a.shape[:-1], (depth,))
    if flatten:
        left = compute(
            _ROWS, (product(outer), *inner), lambda i: a[(*unravel(i[0], outer), *i[1:])]
        )
    else:
        left = compute(_ROWS, (*outer, *inner), lambda i: a[i])
    rows = left if is_rounded else rounded_rows(left)

    def meeting(i: Indices, tap: Indices) -> tuple[Indices, Indices]:
        row = (*broadcast_indices(rows.shape[:-3], i[:-2]), i[-2])
        return row, (*broadcast_indices(batch, (0,) * b.rank + i[:-2]), i[-1])

    sums = rounded_sums((rows.shape[0], width) if flatten else shape, (), rows, columns, meeting)
    return compute(
        "matmul", shape, lambda i: sums[(ravel(i[:-1], shape[:-1]), i[-1]) if flatten else i]
    )


class RoundedConv(RoundedContraction, DirectConv):
    """Rounds the channels of each pixel, so that every tap of the window is a chunk or several."""

    name = "direct_int16"

    def applies(self, problem: Problem) -> bool:
        return problem.has_anchors("conv") and may_round(problem) and super().applies(problem)

    def chunks(self, problem: Problem) -> Chunks:
        return Chunks.of(problem.anchors[0].operands[1].shape[1])

    def column_axis(self, problem: Problem) -> int:
        return 1

    def sizes(self, problem: Problem) -> Sizes:
        sizes = replace(super().sizes(problem), inner_depth=self.chunks(problem).length)
        is_pointwise = product(problem.anchors[0].operands[1].shape[2:]) == 1
        return replace(sizes, has_even_rows=sizes.has_even_rows or is_pointwise)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"conv": _rounded_conv}


def _rounded_conv(x: Tensor, w: Tensor, *, groups: int, **attributes: Any) -> Tensor:
    window = Window(w.shape[2:], **attributes)
    pixels, filters, depth = window.output_shape(x), w.shape[0] // groups, w.shape[1]
    source, is_pointwise = window.padded(x, 0), product(window.size) == 1
    columns = rounded_columns(
        (groups, filters, *window.size, depth),
        lambda i: w[(i[0] * filters + i[1], i[-1], *i[2:-1])],
    )

    def read_by(pixel: Index, tap: Indices) -> Indices:
        return window.tap(unravel(pixel, pixels), tap)

    # A window of one pixel rounds only the pixels that its strides land on.
    def row_element(i: Indices) -> Expr:
        at = read_by(i[2], (0,) * len(pixels)) if is_pointwise else i[2:-1]
        return source[(i[0], i[1] * depth + i[-1], *at)]

    def meeting(i: Indices, tap: Indices) -> tuple[Indices, Indices]:
        image, group, pixel, column = i
        at = (pixel,) if is_pointwise else read_by(pixel, tap)
        return (image, group, *at), (group, column, *tap)

    places = (product(pixels),) if is_pointwise else source.shape[2:]
    rows = rounded_rows(compute(_ROWS, (x.shape[0], groups, *places, depth), row_element))
    shape = (x.shape[0], groups, product(pixels), filters)
    sums = rounded_sums(shape, window.size, rows, columns, meeting)
    return compute(
        "conv",
        (x.shape[0], w.shape[0], *pixels),
        lambda i: sums[i[0], i[1] // filters, ravel(i[2:], pixels), i[1] % filters],
    )
