"""The register tile that every product is built on.

A product's expression has three stages. `rows` and `columns` copy the two operands, so that a
schedule can pack either or inline it. `sums` multiplies them, with the rows and the columns as its
last two axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.ir.index import Index, product, ravel, unravel, variable
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Stage, Tensor, stages_of
from tensorkiln.schedule import Schedule
from tensorkiln.strategy.cpu.elements import arrange
from tensorkiln.strategy.cpu.machine import Tile


class Product(NamedTuple):
    sums: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def behind(cls, result: Tensor) -> Product:
        """The last reduction that a tensor is computed from, with its two operands."""
        sums = [
            stage for stage in stages_of([result]) if isinstance(stage, Stage) and stage.reducer
        ]
        return cls(sums[-1].outputs[0], *sums[-1].inputs)


def can_flatten(shape: Sequence[Index]) -> bool:
    """Whether one loop over these axes gives back its own variable as their row-major position."""
    position = variable("position", product(shape)).value
    return ravel(unravel(position, shape), shape) == position


def store_tile(s: Schedule, rows: str, columns: str, lanes: int) -> None:
    """Makes the two innermost loops of a stage the unrolled rows and vectors of a tile."""
    vectors, lane = step.split(s, columns, lanes)
    arrange(s, s.owner(rows).name, [rows, vectors, lane])
    step.unroll(s, rows)
    step.unroll(s, vectors)
    step.vectorise(s, lane)


def accumulate_tile(s: Schedule, sums: str, loop: str, lanes: int, unroll: int) -> str:
    """Computes a tile of `sums` in registers for each iteration of `loop`.

    Returns the innermost reduction loop that is left rolled.
    """
    nest = s.nest(sums)
    *_, rows, columns = [root for root in nest.spatial_roots if not root.endswith("/part")]
    step.compute_at(s, sums, loop)
    layout = Layout.plain(len(nest.axes)).blocked(nest.spatial_roots.index(columns), lanes)
    step.transform_layout(s, sums, str(layout))
    step.store_at(s, sums, scope="local")
    store_tile(s, rows, columns, lanes)
    depth, extent = nest.reduce_roots[-1], nest.reduce_axes[-1].extent
    if unroll > 1:
        depth, copies = step.split(s, depth, unroll)
        step.unroll(s, copies)
        if not isinstance(extent, int) or extent % unroll or nest.limits:
            step.partition(s, depth)
    return depth


def reduction_unroll(extent: Index, tile: Tile) -> int:
    """Enough copies to hide the loop's own work, without a remainder where that can be had."""
    if not isinstance(extent, int):
        return 1
    if extent <= 4:
        return max(extent, 1)
    wanted = 4 if tile.rows * tile.vectors <= 12 else 2
    return next(copies for copies in (wanted, 2, 1) if extent % copies == 0)
