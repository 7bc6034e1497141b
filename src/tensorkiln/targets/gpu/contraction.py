"""Computes a matrix product or a convolution, with a tile of the result for each block."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from tensorkiln import schedule as step
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import LOCAL
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.access import innermost_axis
from tensorkiln.targets.common.algorithm import Algorithm, Decisions
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange, inline_all_but, memory_order
from tensorkiln.targets.gpu.forms import ProductForm
from tensorkiln.targets.gpu.generic import one_per_thread
from tensorkiln.targets.gpu.layers import GpuProductSizes, ProductLayer
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import bind_blocks


class GpuContraction(Algorithm):
    """Deals tiles out to blocks. A subclass says how a block computes its tile."""

    prefix: str
    tail = "guard"
    """The policy for the last tiles."""

    def __init__(self, layer: ProductLayer) -> None:
        self.layer, self.name = layer, f"{self.prefix}_{layer.suffix}"

    @abstractmethod
    def form(self, problem: Problem) -> ProductForm: ...

    @abstractmethod
    def tile_shape(self, decisions: Decisions) -> tuple[int, int]: ...

    @abstractmethod
    def pack(self, s: Schedule, operands: Sequence[Tensor]) -> None:
        """Lays out whatever is constant."""

    @abstractmethod
    def compute_tile(
        self,
        s: Schedule,
        product: ProductStages,
        loops: tuple[str, str, str],
        decisions: Decisions,
        x_is_rows: bool,
    ) -> None:
        """Schedules a tile, given the innermost block loop and the tile's rows and columns."""

    def sizes(self, problem: Problem) -> GpuProductSizes:
        return self.layer.sizes(problem, self.form(problem))

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        found = ProductStages.behind(expression.anchors[0].results[0])
        result, axes, sums = expression.outputs[0], self.layer.axes(problem), found.sums.name
        self.pack(s, (found.rows, found.columns))
        inline_all_but(s, [found.rows.name, found.columns.name])
        x_is_rows = innermost_axis(s.layout(result), result.shape) not in (axes.column, None)
        if decisions["depth_parts"] > 1:
            found, loops = _split_depth(s, found, decisions["depth_parts"], x_is_rows)
            _join_parts(s, result.name, sums, min(Gpu.of(problem.target).max_threads, 128))
        else:
            loops = self._result_loops(s, result.name, problem)
        (*batch, rows, columns), (height, width) = loops, self.tile_shape(decisions)
        row_tiles, rows = step.split(s, rows, height, self.tail)
        column_tiles, columns = step.split(s, columns, width, self.tail)
        blocks = [*batch, row_tiles, column_tiles]
        arrange(s, s.owner(rows).name, [*blocks, rows, columns])
        bind_blocks(s, blocks)
        self.compute_tile(s, found, (column_tiles, rows, columns), decisions, x_is_rows)

    def _result_loops(self, s: Schedule, name: str, problem: Problem) -> list[str]:
        """Returns the result's batch loops, then one over the rows and one over the columns."""
        axes, roots = self.layer.axes(problem), s.nest(name).spatial_roots
        batch, rows = ([roots[axis] for axis in each] for each in (axes.batch, axes.rows))
        column = roots[axes.column]
        if self.layer.groups(problem) > 1:
            group, column = step.split(s, column, typical(self.sizes(problem).columns))
            batch.insert(0, group)
        arrange(s, name, [*batch, *rows, column])
        return [*batch, step.fuse(s, rows), column]


def _split_depth(
    s: Schedule, found: ProductStages, count: int, x_is_rows: bool
) -> tuple[ProductStages, list[str]]:
    nest, rank = s.nest(found.sums.name), found.sums.rank
    length = typical(nest.reduce_axes[0].extent) // count
    partial = step.split_reduction(s, nest.reduce_roots[0], length, "outer")
    sums = step.cache_write(s, partial)
    tile_axes = [rank - 2, rank - 1][:: -1 if x_is_rows else 1]
    step.transform_layout(s, partial, str(Layout.permuted([rank, *range(rank - 2), *tile_axes])))
    *others, part = s.nest(partial).spatial_roots
    return found._replace(sums=s.tensor(sums)), [part, *others]


def _join_parts(s: Schedule, result: str, sums: str, threads: int) -> None:
    nest = s.nest(result)
    loops = [nest.spatial_roots[axis] for axis in memory_order(s, nest) or [0]]
    arrange(s, result, loops)
    step.compute_at(s, sums, one_per_thread(s, loops, threads))
    step.store_at(s, sums, scope=LOCAL.name)
