"""Decides how a product goes through the caches: its blocks and its prefetches."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.ir.index import Index, Shape
from tensorkiln.targets.common.algorithm import Decisions
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.images import planned_size
from tensorkiln.targets.cpu.machine import Machine, Tile, even_size

LEAST_STEPS = 8
"""Starting and storing a tile takes as long as so many steps of its sum."""
_STREAMING_ROWS = 256
_DEPTH_BLOCK = 512
_FEW_ROWS = 128
_SHORT_DEPTH = 128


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
    may_have_one_row: bool = False
    """Whether its rows are open and are often one, as a token's are."""
    image: Shape = ()
    """The shape of the result, if its rows are pixels."""
    is_row_of_image: bool = False
    """Whether the batch counts an image's rows, which all meet the same weights."""
    groups: int = 1
    """The last factor of the batch, whose products lie side by side in the same rows."""

    @property
    def is_image(self) -> bool:
        return len(self.image) == 4

    def planned(self, extent: Index) -> int:
        return planned_size(extent, self.image)


def cached_tasks(
    machine: Machine, sizes: Sizes, tile: Tile, panels: int, element: int
) -> Decisions:
    """Cuts the rows into blocks that suit the caches, and deals blocks and panels to threads."""
    batch, rows, columns = map(sizes.planned, (sizes.batch, sizes.rows, sizes.columns))
    block = max(machine.block_bytes // (typical(sizes.row_elements) * element), tile.rows)
    is_streamed = typical(sizes.depth) * columns * element > machine.block_bytes
    if is_streamed:
        # Each block streams all the weights, which costs more than rows that leave the cache.
        block = max(block, _STREAMING_ROWS)
    elif rows > columns:
        # The weights stay in the cache, so small blocks cost nothing and balance better.
        block = min(block, max(parts(rows * batch, 8 * machine.cores), 4 * tile.rows))
    if not isinstance(sizes.rows, int) and not sizes.is_image:
        # The last block may be of any size, so threads do better to divide the columns of each.
        is_wide = is_streamed and panels >= 2 * machine.cores and machine.is_balanced(panels)
        share = not (is_wide and sizes.batch == 1)
        block = min(block, _STREAMING_ROWS)
        return {"block_tiles": block // tile.rows, "task_panels": 1, "share_blocks": int(share)}
    if isinstance(sizes.rows, int):
        block = even_size(rows, block, tile.rows)
    blocks = batch * parts(rows, block)
    strips = 1 if blocks >= 4 * machine.cores and machine.is_balanced(blocks) else panels
    return {"block_tiles": block // tile.rows, "task_panels": panels // strips, "share_blocks": 1}


def group_order(sizes: Sizes) -> Decisions:
    """Decides whether a thread takes every group of some pixels, or every pixel of some groups.

    The first way it reads all the weights. The second way its pixels come from other cores' caches,
    and its results share lines with theirs.
    """
    if sizes.groups == 1:
        return {}
    pixels = sizes.planned(sizes.rows) * typical(sizes.row_elements + sizes.columns)
    return {"groups_inside": int(pixels >= typical(sizes.depth * sizes.columns))}


def depth_block_of(machine: Machine, sizes: Sizes, tile: Tile, block_rows: int) -> int:
    """Cuts the reduction if a panel and the next would push the rows out of the cache."""
    depth, step_bytes = typical(sizes.depth), tile.vectors * machine.vector_bytes
    if 2 * depth * step_bytes < machine.block_bytes or sizes.planned(sizes.rows) <= 2 * tile.rows:
        return 0
    # Few rows keep their sums near, so short blocks cost little and fit the first-level cache.
    most = machine.l1_bytes * 2 // 3 // step_bytes if block_rows <= _FEW_ROWS else _DEPTH_BLOCK
    inner = sizes.inner_depth
    if sizes.depth == inner or not isinstance(inner, int):
        return even_size(depth, most, 16)
    return next((n for n in range(most, most // 2, -1) if inner % n == 0), max(inner, most))


def prefetches(
    machine: Machine, sizes: Sizes, arithmetic: Arithmetic, block_rows: int, depth_block: int
) -> Decisions:
    """Decides whether to fetch the next panel, the next kernels' weights, and the results."""
    lanes, depth = machine.lanes(arithmetic.sum_type), typical(sizes.depth)
    vectors = parts(typical(sizes.columns), lanes)
    outputs = sizes.planned(sizes.batch * sizes.rows) * vectors
    weight_bytes = depth * vectors * lanes * arithmetic.operand_type.size
    # Weights that stay in the cache for several blocks were fetched by the kernel before.
    is_kept = (
        weight_bytes <= machine.block_bytes
        and (isinstance(sizes.rows, int) or sizes.is_image)
        and (sizes.planned(sizes.rows) >= 2 * block_rows or sizes.is_row_of_image)
    )
    is_brief = machine.is_brief(outputs * max(depth / arithmetic.group, LEAST_STEPS) / 2)
    leaves_cache = 2 * outputs * machine.vector_bytes >= machine.l2_bytes * machine.cores
    return {
        # One row reads each weight once and in order, which the hardware follows by itself.
        "prefetch": int(sizes.rows != 1 and not is_kept and weight_bytes > machine.l1_bytes),
        "prefetch_next": int(is_kept and is_brief),
        # A short sum writes its tile before the hardware has found out where the next one lies.
        "prefetch_results": int(leaves_cache and depth <= _SHORT_DEPTH and not depth_block),
    }
