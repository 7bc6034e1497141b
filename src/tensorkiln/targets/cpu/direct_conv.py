"""Computes a convolution as a product whose rows are output pixels, with no copy of its windows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Expr, Operand
from tensorkiln.ir.index import Index, product, ravel, unravel
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.window import Window
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import can_flatten, has_work
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.contraction import Contraction, Sizes


def _conv_as_product(
    x: Tensor, w: Tensor, border: Operand, *, arithmetic: Arithmetic, groups: int, **attributes: Any
) -> Tensor:
    window = Window(w.shape[2:], **attributes)
    pixels, filters = window.output_shape(x), w.shape[0] // groups
    source, w = window.padded(arithmetic.whole_groups(x, 1), border), arithmetic.whole_groups(w, 1)
    rows = compute("rows", source.shape, lambda i: source[i])
    columns = compute(
        "columns", (groups, filters, *w.shape[1:]), lambda i: w[(i[0] * filters + i[1], *i[2:])]
    )

    def term(i: Indices, k: Indices) -> Expr:
        (image, group, pixel, column), (*offset, channel) = i, k
        tap = window.tap(unravel(pixel, pixels), offset)
        weight = columns[(group, column, channel, *offset)]
        return arithmetic.term(rows[(image, group * w.shape[1] + channel, *tap)], weight)

    shape = (x.shape[0], groups, product(pixels), filters)
    sums = reduce("sums", shape, (*w.shape[2:], w.shape[1]), term)
    return compute(
        "conv",
        (x.shape[0], w.shape[0], *pixels),
        lambda i: sums[i[0], i[1] // filters, ravel(i[2:], pixels), i[1] % filters],
    )


def _column_of(w: Tensor, i: Indices) -> tuple[Index | None, ...]:
    return (i[1], *[None] * (w.rank - 1))


class DirectConv(Contraction):
    name = "direct"

    def applies(self, problem: Problem) -> bool:
        is_conv = problem.has_anchors("conv") or problem.has_anchors("integer_conv")
        if not is_conv or not has_work(problem):
            return False
        result = problem.anchors[0].results[0]
        return can_flatten(result.shape[2:]) and isinstance(result.shape[1], int)

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(problem.anchors[0].results[0].rank)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        arithmetic = Arithmetic.of(problem)
        multiply = partial(_conv_as_product, arithmetic=arithmetic)
        return {problem.anchors[0].op.name: arithmetic.operator(multiply, _column_of)}

    def sizes(self, problem: Problem) -> Sizes:
        conv = problem.anchors[0]
        (_, w, *_), shape, groups = conv.operands, conv.results[0].shape, conv.attributes["groups"]
        strides, is_pointwise = conv.attributes["strides"], product(w.shape[2:]) == 1
        return Sizes(
            batch=shape[0] * groups,
            rows=product(shape[2:]),
            columns=shape[1] // groups,
            depth=product(w.shape[1:]),
            inner_depth=w.shape[1],
            row_elements=w.shape[1] * (1 if is_pointwise else product(strides)),
            column_axis=1,
            has_even_rows=len(shape) == 3 or (is_pointwise and product(strides) == 1),
        )

    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        image, channel, *pixels = s.nest(name).loops
        group, column = step.split(s, channel, typical(self.sizes(problem).columns))
        return [image, group], pixels, column

    def panel_layout(self, columns: Tensor, width: int) -> Layout:
        return Layout.permuted([0, 1, *range(3, columns.rank), 2]).blocked(1, width)

    def depth_axis(self, rows: Tensor) -> int:
        return 1
