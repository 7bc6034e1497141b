"""Computes a convolution as a product whose rows are output pixels, with no copy of its windows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.expr import Expr, Operand
from tensorkiln.ir.index import product, ravel, unravel
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.window import Window
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.byte_products import filter_column
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import can_flatten, has_work
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.contraction import Contraction
from tensorkiln.targets.cpu.machine import Machine
from tensorkiln.targets.cpu.product_caching import Sizes

_DIVISION_CYCLES = 30


def _conv_as_product(
    x: Tensor,
    w: Tensor,
    border: Operand,
    *,
    arithmetic: Arithmetic,
    flatten: bool,
    groups: int,
    **attributes: Any,
) -> Tensor:
    window = Window(w.shape[2:], **attributes)
    pixels, filters = window.output_shape(x), w.shape[0] // groups
    source, w = window.padded(arithmetic.whole_groups(x, 1), border), arithmetic.whole_groups(w, 1)
    rows = compute("rows", source.shape, lambda i: source[i])
    columns = compute(
        "columns", (groups, filters, *w.shape[1:]), lambda i: w[(i[0] * filters + i[1], *i[2:])]
    )

    def term(i: Indices, k: Indices) -> Expr:
        (image, group, *pixel, column), (*offset, channel) = i, k
        tap = window.tap(unravel(pixel[0], pixels) if flatten else pixel, offset)
        weight = columns[(group, column, channel, *offset)]
        return arithmetic.term(rows[(image, group * w.shape[1] + channel, *tap)], weight)

    def element(i: Indices) -> Expr:
        pixel = [ravel(i[2:], pixels)] if flatten else i[2:]
        return sums[(i[0], i[1] // filters, *pixel, i[1] % filters)]

    shape = (x.shape[0], groups, *([product(pixels)] if flatten else pixels), filters)
    sums = reduce("sums", shape, (*w.shape[2:], w.shape[1]), term)
    return compute("conv", (x.shape[0], w.shape[0], *pixels), element)


class DirectConv(Contraction):
    name = "direct"
    flattens = True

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
        multiply = partial(_conv_as_product, arithmetic=arithmetic, flatten=self.flattens)
        return {problem.anchors[0].op.name: arithmetic.operator(multiply, filter_column)}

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
            image=shape,
            has_even_rows=len(shape) == 3 or (is_pointwise and product(strides) == 1),
            groups=groups,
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


_FLAT = DirectConv()


class RowConv(DirectConv):
    """Keeps each tile within one row of an image whose width is open.

    A tile that may cross rows divides by the width to find each of its pixels, which takes as long
    as a short sum.
    """

    name = "direct_rows"
    flattens = False

    def applies(self, problem: Problem) -> bool:
        if not super().applies(problem):
            return False
        shape = problem.anchors[0].results[0].shape
        is_open = len(shape) == 4 and not isinstance(shape[-1], int)
        is_dense = problem.anchors[0].attributes["groups"] == 1
        return is_open and is_dense and not super().sizes(problem).has_even_rows

    def sizes(self, problem: Problem) -> Sizes:
        whole = super().sizes(problem)
        *_, height, width = whole.image
        return replace(
            whole, batch=whole.batch * height, rows=width, has_even_rows=True, is_row_of_image=True
        )

    def estimate(self, problem: Problem) -> float:
        sizes, machine = self.sizes(problem), Machine.of(problem.target)
        weight_bytes = typical(sizes.depth * sizes.columns) * self.operand_type(problem).size
        passes = sizes.planned(sizes.batch) * (weight_bytes > machine.block_bytes)
        # Each row ends in a short tile, which takes nearly as long as a whole one.
        ragged = 1 + 1 / sizes.planned(sizes.rows)
        flat = _FLAT.estimate(problem)
        dividing = _DIVISION_CYCLES * sizes.planned(sizes.batch * sizes.rows)
        saving = flat / (flat + dividing)
        return flat * ragged * saving + passes * weight_bytes / machine.streaming_rate

    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        batch, (height, width), column = super().result_loops(s, name, problem)
        return [*batch, height], [width], column
