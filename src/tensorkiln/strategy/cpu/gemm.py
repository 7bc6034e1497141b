"""Matrix products, and convolutions as products whose rows are output pixels.

A task takes a block of rows and some panels of columns. The block stays in the second-level cache
while each panel streams past it, and the next panel is prefetched meanwhile.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.index import Index, product, ravel, unravel
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute, reduce
from tensorkiln.ops.elementwise import broadcast_indices, common_shape
from tensorkiln.ops.window import Window
from tensorkiln.schedule import Schedule
from tensorkiln.strategy.algorithm import Algorithm, Decisions
from tensorkiln.strategy.cpu.access import contiguous_axis, innermost_axis, is_plain_read
from tensorkiln.strategy.cpu.elements import (
    arrange,
    inline_all_but,
    lay_out_like_operands,
    map_elements,
)
from tensorkiln.strategy.cpu.machine import (
    MEMORY_BYTES_PER_CYCLE,
    STRIDED_CYCLES,
    TASK_CYCLES,
    Machine,
    Tile,
    even_size,
    parts,
    typical,
)
from tensorkiln.strategy.cpu.tiles import (
    Product,
    accumulate_tile,
    can_flatten,
    reduction_unroll,
    store_tile,
)
from tensorkiln.strategy.problem import Problem


@dataclass(frozen=True)
class Sizes:
    batch: Index
    rows: Index
    columns: Index
    depth: Index
    """The terms of each sum."""
    inner_depth: Index
    """The extent of the innermost reduction loop."""
    row_elements: Index
    """What each further row adds to the operand that a block reads."""
    column_axis: int
    has_even_rows: bool
    """Whether rows lie a fixed stride apart, so that a tile needs no address register for each."""


class _Contraction(Algorithm):
    @abstractmethod
    def sizes(self, problem: Problem) -> Sizes: ...

    @abstractmethod
    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        """The result's batch loops, row loops and column loop."""

    @abstractmethod
    def panel_layout(self, columns: Tensor, width: int) -> Layout:
        """Lays out `columns` in the order that a tile reads it."""

    def estimate(self, problem: Problem) -> float:
        machine, sizes = Machine.of(problem.target), self.sizes(problem)
        output, d = problem.workload.reference.outputs[0], self.default_decisions(problem)
        rows, columns, depth = map(typical, (sizes.rows, sizes.columns, sizes.depth))
        vectors = parts(columns, machine.lanes(output.dtype))
        sweep = machine.sweep_cycles(Tile(d["tile_rows"], d["tile_vectors"]), rows, vectors)
        streaming = depth * columns * output.dtype.size / MEMORY_BYTES_PER_CYCLE
        cycles = max(typical(sizes.batch) * sweep * depth, streaming)
        return cycles + scatter_cycles(problem, sizes.column_axis)

    def default_decisions(self, problem: Problem) -> Decisions:
        machine, sizes = Machine.of(problem.target), self.sizes(problem)
        dtype = problem.heavy[0].results[0].dtype
        batch, rows, columns, depth = map(
            typical, (sizes.batch, sizes.rows, sizes.columns, sizes.depth)
        )
        lanes, budget = machine.lanes(dtype), machine.l2_bytes * 2 // 5
        # Each possible size of the last tile is another copy of the code.
        most_rows = 6 if not isinstance(sizes.rows, int) else 14 if sizes.has_even_rows else 8
        guessed_rows = rows if isinstance(sizes.rows, int) else 60 * parts(rows, 60)
        tile = machine.best_tile(guessed_rows, parts(columns, lanes), most_rows)
        panels = parts(columns, tile.vectors * lanes)
        block = max(budget // (typical(sizes.row_elements) * dtype.size), tile.rows)
        if depth * columns * dtype.size <= budget and rows > columns:
            # The weights stay in the cache, so small blocks cost nothing and balance better.
            block = min(block, max(parts(rows * batch, 8 * machine.cores), 4 * tile.rows))
        if isinstance(sizes.rows, int):
            block = even_size(rows, block, tile.rows)
        block = max(block // tile.rows, 1) * tile.rows
        blocks = batch * parts(rows, block)
        has_enough = isinstance(sizes.rows, int) and blocks >= 4 * machine.cores
        task_panels = panels if has_enough and machine.is_balanced(blocks) else 1
        while block > 4 * tile.rows and not machine.is_balanced(
            blocks * parts(panels, task_panels)
        ):
            block = even_size(rows, block - tile.rows, tile.rows)
            blocks = batch * parts(rows, block)
        work = batch * rows * parts(columns, lanes) * max(depth, 8) / 2
        is_fixed = all(isinstance(n, int) for n in (sizes.batch, sizes.rows, sizes.columns))
        return {
            "tile_rows": tile.rows,
            "tile_vectors": tile.vectors,
            "block_tiles": block // tile.rows,
            "task_panels": task_panels,
            "unroll": reduction_unroll(sizes.inner_depth, tile),
            "prefetch": int(depth * columns * dtype.size > machine.l1_bytes),
            "threaded": int(machine.is_threaded and (work > TASK_CYCLES or not is_fixed)),
        }

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine, sizes = Machine.of(problem.target), self.sizes(problem)
        sums, left, right = Product.behind(expression.heavy[0].results[0])
        lanes = machine.lanes(sums.dtype)
        width = decisions["tile_vectors"] * lanes
        is_packed = s.is_constant(right)
        if is_packed:
            step.precompute(s, right.name, str(self.panel_layout(right, width)))
        inline_all_but(s, [left.name, right.name])

        result = expression.outputs[0].name
        batch, rows, columns = self.result_loops(s, result, problem)
        arrange(s, result, [*batch, *rows, columns])
        tiles, row = step.split(s, step.fuse(s, rows), decisions["tile_rows"], "peel")
        block, tiles = step.split(s, tiles, decisions["block_tiles"])
        panel, column = step.split(s, columns, width, "peel")
        strip, panel = step.split(s, panel, decisions["task_panels"])
        arrange(s, result, [*batch, block, strip, panel, tiles, row, column])
        task = step.fuse(s, [*batch, block, strip])
        if decisions["threaded"]:
            step.parallel(s, task)
        store_tile(s, row, column, lanes)
        depth = accumulate_tile(s, sums.name, tiles, lanes, decisions["unroll"])

        if is_packed and decisions["prefetch"]:
            step.prefetch(s, right.name, over=panel, at=depth)
        elif not is_packed:
            is_reused = typical(sizes.rows) > 4 * decisions["tile_rows"]
            self._stage_columns(s, machine, right, panel, width, is_reused)
        has_all_columns = decisions["task_panels"] * width >= typical(sizes.columns)
        self._stage_rows(s, machine, left, task if has_all_columns else None)

    def _stage_columns(
        self, s: Schedule, machine: Machine, right: Tensor, panel: str, width: int, is_reused: bool
    ) -> None:
        nest, layout = s.nest(right.name), self.panel_layout(right, width)
        column = nest.axes[layout.parts[-1][0]]
        if (
            is_plain_read(s, nest, nest.axes)
            and contiguous_axis(s, nest) is column
            and not is_reused
        ):
            step.inline(s, right.name)
        else:
            step.compute_at(s, right.name, panel)
            step.transform_layout(s, right.name, str(layout))
            map_elements(s, machine, right.name, threaded=False)

    def _stage_rows(self, s: Schedule, machine: Machine, left: Tensor, task: str | None) -> None:
        """Copies the rows, for each task or else once, unless they can be read where they are."""
        nest = s.nest(left.name)
        axis = self.depth_axis(left)
        is_shallow = typical(left.shape[axis]) < machine.lanes(left.dtype)
        is_adjacent = is_shallow or contiguous_axis(s, nest) is nest.axes[axis]
        if is_adjacent and is_plain_read(s, nest, nest.axes[axis:]):
            step.inline(s, left.name)
            return
        if is_shallow:
            lay_out_like_operands(s, left.name)
        else:
            order = [other for other in range(left.rank) if other != axis]
            step.transform_layout(s, left.name, str(Layout.permuted([*order, axis])))
        if task:
            step.compute_at(s, left.name, task)
        map_elements(s, machine, left.name, threaded=task is None)

    @abstractmethod
    def depth_axis(self, rows: Tensor) -> int:
        """The axis of `rows` that the innermost reduction loop runs along."""


def scatter_cycles(problem: Problem, vector_axis: int) -> float:
    """What it costs to store vectors along this axis in the output's layout."""
    shape = problem.workload.reference.outputs[0].shape
    is_adjacent = innermost_axis(problem.output_layouts[0], shape) == vector_axis
    return 0 if is_adjacent else STRIDED_CYCLES * typical(product(shape))


def matmul_as_product(a: Tensor, b: Tensor, flatten: bool) -> Tensor:
    """With `flatten`, every axis of `a` but the last counts as rows. `b` has no batch then."""
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if flatten:
        rows = compute(
            "rows",
            (product(a.shape[:-1]), a.shape[-1]),
            lambda i: a[(*unravel(i[0], a.shape[:-1]), i[1])],
        )
    else:
        rows = compute("rows", a.shape, lambda i: a[i])
    columns = compute("columns", b.shape, lambda i: b[i])

    def term(i: Indices, k: Indices) -> Expr:
        own = broadcast_indices(b.shape[:-2], (0,) * b.rank + i[:-2])
        return (
            rows[(*broadcast_indices(rows.shape[:-2], i[:-2]), i[-2], *k)]
            * columns[(*own, *k, i[-1])]
        )

    if not flatten:
        sums = reduce("sums", shape, a.shape[-1:], term)
        return compute("matmul", shape, lambda i: sums[i])
    sums = reduce("sums", (rows.shape[0], shape[-1]), a.shape[-1:], term)
    return compute("matmul", shape, lambda i: sums[ravel(i[:-1], shape[:-1]), i[-1]])


def matrix_panels(columns: Tensor, width: int) -> Layout:
    last = columns.rank - 1
    return Layout.permuted([*range(last - 1), last, last - 1]).blocked(last, width)


class Gemm(_Contraction):
    name = "gemm"

    def applies(self, problem: Problem) -> bool:
        return problem.has_heavy("matmul") and has_work(problem)

    def _flattens(self, problem: Problem) -> bool:
        a, b = problem.heavy[0].operands
        return product(b.shape[:-2]) == 1 and can_flatten(a.shape[:-1])

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"matmul": partial(matmul_as_product, flatten=self._flattens(problem))}

    def sizes(self, problem: Problem) -> Sizes:
        shape, depth = problem.heavy[0].results[0].shape, problem.heavy[0].operands[0].shape[-1]
        first_row = 0 if self._flattens(problem) else len(shape) - 2
        batch, rows = product(shape[:first_row]), product(shape[first_row:-1])
        return Sizes(
            batch, rows, shape[-1], depth, depth, depth, len(shape) - 1, isinstance(depth, int)
        )

    def result_loops(
        self, s: Schedule, name: str, problem: Problem
    ) -> tuple[list[str], list[str], str]:
        *outer, columns = s.nest(name).loops
        first_row = 0 if self._flattens(problem) else len(outer) - 1
        return outer[:first_row], outer[first_row:], columns

    def panel_layout(self, columns: Tensor, width: int) -> Layout:
        return matrix_panels(columns, width)

    def depth_axis(self, rows: Tensor) -> int:
        return rows.rank - 1


def has_work(problem: Problem) -> bool:
    """Whether no operand or result of a heavy operator is known to be empty."""
    return all(0 not in x.shape for each in problem.heavy for x in each.operands + each.results)


def _conv_as_product(x: Tensor, w: Tensor, *, groups: int, **attributes: Any) -> Tensor:
    window = Window(w.shape[2:], **attributes)
    pixels, filters = window.output_shape(x), w.shape[0] // groups
    source = window.padded(x, 0)
    rows = compute("rows", source.shape, lambda i: source[i])
    columns = compute(
        "columns", (groups, filters, *w.shape[1:]), lambda i: w[(i[0] * filters + i[1], *i[2:])]
    )

    def term(i: Indices, k: Indices) -> Expr:
        (image, group, pixel, column), (*offset, channel) = i, k
        tap = window.tap(unravel(pixel, pixels), offset)
        weight = columns[(group, column, channel, *offset)]
        return rows[(image, group * w.shape[1] + channel, *tap)] * weight

    shape = (x.shape[0], groups, product(pixels), filters)
    sums = reduce("sums", shape, (*w.shape[2:], w.shape[1]), term)
    return compute(
        "conv",
        (x.shape[0], w.shape[0], *pixels),
        lambda i: sums[i[0], i[1] // filters, ravel(i[2:], pixels), i[1] % filters],
    )


class DirectConv(_Contraction):
    name = "direct"

    def applies(self, problem: Problem) -> bool:
        if not problem.has_heavy("conv") or not has_work(problem):
            return False
        result = problem.heavy[0].results[0]
        return can_flatten(result.shape[2:]) and isinstance(result.shape[1], int)

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(problem.heavy[0].results[0].rank)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"conv": _conv_as_product}

    def sizes(self, problem: Problem) -> Sizes:
        conv = problem.heavy[0]
        (_, w), shape, groups = conv.operands, conv.results[0].shape, conv.attributes["groups"]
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
