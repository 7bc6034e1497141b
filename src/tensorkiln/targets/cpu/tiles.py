"""Schedules the register tile that every product is built on."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.cpu.machine import Tile


def store_tile(s: Schedule, rows: str, columns: str, lanes: int) -> None:
    """Makes the two innermost loops of a stage the unrolled rows and vectors of a tile."""
    step.vectorise(s, _unroll_tile(s, rows, columns, lanes))


def _unroll_tile(s: Schedule, rows: str, columns: str, lanes: int, *innermost: str) -> str:
    vectors, lane = step.split(s, columns, lanes)
    arrange(s, s.owner(rows).name, [rows, vectors, lane, *innermost])
    step.unroll(s, rows)
    step.unroll(s, vectors)
    return lane


def accumulate_tile(
    s: Schedule,
    sums: str,
    loop: str,
    lanes: int,
    unroll: int,
    dot: DotProduct | None = None,
    run: int | None = None,
) -> str:
    """Computes a tile of `sums` in registers for each iteration of `loop`.

    `run` is how many terms of a row lie side by side, if not all do. Returns the innermost
    reduction loop that is left rolled.
    """
    nest = s.nest(sums)
    *_, rows, columns = (root for root in nest.spatial_roots if not root.endswith("/part"))
    step.compute_at(s, sums, loop)
    layout = Layout.plain(len(nest.axes)).blocked(nest.spatial_roots.index(columns), lanes)
    step.transform_layout(s, sums, str(layout))
    step.store_at(s, sums, scope="local")
    depth, extent = nest.reduce_roots[-1], nest.reduce_axes[-1].extent
    if run:
        (_, depth), extent = step.split(s, depth, run), run
    if dot:
        (depth, group), extent = step.split(s, depth, dot.terms), extent // dot.terms
        step.tensorise(s, _unroll_tile(s, rows, columns, lanes, group), dot.name)
    else:
        store_tile(s, rows, columns, lanes)
    if unroll > 1:
        depth, copies = step.split(s, depth, unroll)
        step.unroll(s, copies)
        if extent % unroll != 0 or nest.limits:
            step.partition(s, depth)
    return depth


def prefetch_results(s: Schedule, result: Tensor, tiles: str, depth: str) -> None:
    """Fetches, while a tile is summed, where it will be stored and what will be added to it."""
    for tensor in (*s.nest(result.name).inputs, result):
        if tensor is result or (tensor in s.inputs and tensor.shape == result.shape):
            step.prefetch_lines(s, tensor.name, tiles, depth, distance=0)


def reduction_unroll(extent: Index, tile: Tile) -> int:
    """Returns enough copies to hide the loop's own work, without a remainder where possible."""
    if not isinstance(extent, int):
        return 1
    if extent <= 4:
        return max(extent, 1)
    wanted = 4 if tile.rows * tile.vectors <= 12 else 2
    return next(copies for copies in (wanted, 2, 1) if extent % copies == 0)
