"""Computes products on tensor cores: of 16-bit floats, of bytes, and of float32 as TF32."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.graph.operator import Compute
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.index import product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.long_sums import LONGEST_PLAIN_PRODUCT
from tensorkiln.schedule.stored_forms import sources_of
from tensorkiln.targets.common.access import innermost_axis
from tensorkiln.targets.common.algorithm import Decisions, Footprints, Sizer
from tensorkiln.targets.common.byte_products import (
    precompute_column_sums,
    product_of_bytes,
    takes_bytes,
)
from tensorkiln.targets.common.constants import pack_constant
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import ProductStages
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.gpu import fragments
from tensorkiln.targets.gpu.contraction import GpuContraction
from tensorkiln.targets.gpu.forms import ProductForm
from tensorkiln.targets.gpu.fragments import WarpSide, slab_bytes
from tensorkiln.targets.gpu.instructions import COLUMNS, DEPTH_BYTES, LANES, ROWS, product_term
from tensorkiln.targets.gpu.layers import CONV, GpuProductSizes
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.tiles import spread_tile
from tensorkiln.targets.gpu.vocabulary import PIPELINES

_SIDES = "row", "column"
_WARPS, _EACH, _SLAB_BYTES = (1, 2, 4), (16, 32, 64), (64, 128)
_MOST_WARPS, _MOST_SUMS = 8, 128
"""The latter is for one thread. Its other registers hold fragments and addresses."""
_LEAST_TERMS = 1 << 16
"""A smaller product is over before tensor cores could gain anything."""

# One processor of a data-centre GPU, in cycles. These come from NVIDIA's published rates.
_SCHEDULERS, _PRODUCT_CYCLES = 4, 8
_SHARED_RATE, _CACHE_RATE, _MEMORY_RATE = 128, 32, 12
"""In bytes a cycle."""
_LATENCY, _BARRIER_CYCLES, _LAUNCH_CYCLES = 600, 60, 4000
_REGISTERS, _OTHER_REGISTERS, _PROCESSOR_SHARED_BYTES = 1 << 16, 80, 164 << 10


@dataclass(frozen=True)
class WarpTile:
    rows: WarpSide
    columns: WarpSide
    slab_bytes: int
    """Along the depth."""
    stages: int

    @classmethod
    def of(cls, decisions: Decisions) -> WarpTile:
        rows, columns = (WarpSide(decisions[f"{x}_warps"], decisions[f"{x}_each"]) for x in _SIDES)
        return cls(rows, columns, decisions["slab_bytes"], decisions["stages"])

    @property
    def warps(self) -> int:
        return self.rows.warps * self.columns.warps

    @property
    def sums(self) -> int:
        return self.rows.each * self.columns.each // LANES

    def shared_bytes(self, dtype: DType) -> int:
        sides = self.rows, self.columns
        return self.stages * sum(slab_bytes(x.width, self.slab_bytes, dtype) for x in sides)

    def fits(self, gpu: Gpu, sizes: GpuProductSizes, dtype: DType, most_sums: int) -> bool:
        return (
            self.rows.width <= sizes.widest[0]
            and self.columns.width <= sizes.widest[1]
            and self.slab_bytes <= sizes.depth_multiple * dtype.size
            and self.warps <= min(_MOST_WARPS, gpu.max_threads // LANES)
            and self.sums <= most_sums
            and self.shared_bytes(dtype) <= gpu.shared_bytes
        )

    def footprints(
        self, gpu: Gpu, sizes: GpuProductSizes, dtype: DType, depth_parts: int, size: Sizer
    ) -> Footprints:
        """Returns its footprints. Among them is `cost`: the cycles of the busiest processor."""
        rows, columns = self.rows, self.columns
        blocks = size(sizes.batch) * depth_parts
        blocks *= parts(size(sizes.rows), rows.width) * parts(size(sizes.columns), columns.width)
        slabs = parts(size(sizes.depth) * dtype.size, self.slab_bytes * depth_parts)
        products = rows.each * columns.each // (ROWS * COLUMNS) * self.slab_bytes // DEPTH_BYTES
        copied = (rows.width + columns.width) * self.slab_bytes
        loaded = (rows.each + columns.each) * self.slab_bytes * self.warps
        stored = rows.width * columns.width * FLOAT32.size / _MEMORY_RATE
        busy = stored + slabs * max(
            products * self.warps * _PRODUCT_CYCLES / _SCHEDULERS,
            (copied + loaded) / _SHARED_RATE,
            copied / _CACHE_RATE,
        )
        issuing = products * _PRODUCT_CYCLES * parts(self.warps, _SCHEDULERS) + _BARRIER_CYCLES
        copying = _LATENCY / (self.stages - 1) + copied / self.warps / _SHARED_RATE
        alone = 2 * _LATENCY + stored + slabs * max(issuing, copying)
        resident = min(
            _REGISTERS // (self.warps * LANES * (self.sums + _OTHER_REGISTERS)),
            _PROCESSOR_SHARED_BYTES // self.shared_bytes(dtype),
        )
        each = parts(blocks, gpu.processors)
        # Blocks that share a processor hide most of each other's waiting, but not all of it.
        cost = max(each * busy, parts(each, max(resident, 1)) * alone) + alone / 4
        if depth_parts > 1:
            cost += _LAUNCH_CYCLES + each * stored
        return {
            "cost": cost,
            "blocks": blocks / gpu.processors,
            "threads": self.warps * LANES,
            "sums": self.sums,
            "loads": copied / (products * self.warps),
            "shared": self.shared_bytes(dtype) / gpu.shared_bytes,
        }


@lru_cache(maxsize=1024)
def _best(gpu: Gpu, sizes: GpuProductSizes, dtype: DType, most_sums: int) -> tuple[WarpTile, int]:
    known = {x: typical(x) for x in (sizes.batch, sizes.rows, sizes.columns, sizes.depth)}
    sides = [WarpSide(*x) for x in itertools.product(_WARPS, _EACH)]
    offered = itertools.starmap(WarpTile, itertools.product(sides, sides, _SLAB_BYTES, PIPELINES))
    fitting = [tile for tile in offered if tile.fits(gpu, sizes, dtype, most_sums)]
    # With a warp for each scheduler, one block alone keeps a processor busy.
    fewest = min(max(tile.warps for tile in fitting), _SCHEDULERS)
    fitting = [tile for tile in fitting if tile.warps >= fewest]

    def cost(option: tuple[WarpTile, int]) -> tuple[float, int]:
        tile, count = option
        found = tile.footprints(gpu, sizes, dtype, count, known.__getitem__)
        return found["cost"], abs(tile.rows.each - tile.columns.each)

    return min(itertools.product(fitting, sizes.depth_parts), key=cost)


class WarpProduct(GpuContraction):
    prefix, tail = "mma", "pad"

    def _type(self, problem: Problem) -> DType | None:
        """Returns the type of the left operand on tensor cores, if they can take the product."""
        gpu, operands = Gpu.of(problem.target), problem.anchors[0].operands
        if len(operands) == 2:
            return fragments.float_type(operands, gpu, problem.target.insists_on_full)
        return operands[0].dtype if gpu.has_tensor_cores and takes_bytes(problem) else None

    def operand_type(self, problem: Problem) -> DType:
        return self._type(problem) or problem.working_type

    def _most_sums(self, problem: Problem) -> int:
        """Counts those that a thread has room for, beside what else wants as many registers.

        That is rounded TF32 operands, a residual, whose loads all start at once, and the totals of
        a long sum.
        """
        expression, dtype = problem.workload.reference, self.operand_type(problem)
        factors = set().union(*map(sources_of, problem.anchors[0].operands))
        others = set(expression.inputs) - expression.constants - factors
        has_residual = any(product(x.shape) != 1 for x in others)
        has_totals = dtype.is_float and ceiling(self.layer.depth(problem)) > LONGEST_PLAIN_PRODUCT
        return _MOST_SUMS >> ((dtype is FLOAT32 or has_residual) + has_totals)

    def applies(self, problem: Problem) -> bool:
        if not self.layer.is_anchor_of(problem) or not self._type(problem):
            return False
        sizes = self.sizes(problem)
        terms = typical(sizes.batch * sizes.rows * sizes.columns * sizes.depth)
        return min(sizes.widest) >= ROWS and terms >= _LEAST_TERMS

    def natural_layout(self, problem: Problem) -> Layout | None:
        rank = problem.anchors[0].results[0].rank
        return Layout.channels_last(rank) if self.layer is CONV else None

    def estimate(self, problem: Problem) -> float:
        """Charges for a result whose columns lie apart, as the next layer must gather them."""
        shape, column = problem.anchors[0].results[0].shape, self.layer.axes(problem).column
        is_scattered = innermost_axis(problem.output_layouts[0], shape) != column
        return typical(product(shape)) * (3 + is_scattered / 2)

    def form(self, problem: Problem) -> ProductForm:
        size = self.operand_type(problem).size
        depth, (short, long) = self.layer.depth(problem) * size, _SLAB_BYTES
        is_long = depth % long == 0 or typical(depth) > 8 * long
        return ProductForm((long if is_long else short) // size, ROWS, product_term)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        layer, dtype = self.layer, self.operand_type(problem)
        multiply = layer.multiply(problem, self.form(problem))

        def floats(a: Tensor, b: Tensor, **attributes: Any) -> Tensor:
            return multiply(fragments.in_type(a, dtype), fragments.in_type(b, dtype), **attributes)

        integers = product_of_bytes(multiply, layer.column_of, dtype)
        return {layer.operator: floats, f"integer_{layer.operator}": integers}

    def default_decisions(self, problem: Problem) -> Decisions:
        gpu, dtype = Gpu.of(problem.target), self.operand_type(problem)
        tile, depth_parts = _best(gpu, self.sizes(problem), dtype, self._most_sums(problem))
        decisions = {"slab_bytes": tile.slab_bytes, "stages": tile.stages}
        for name, side in zip(_SIDES, (tile.rows, tile.columns), strict=True):
            decisions |= {f"{name}_warps": side.warps, f"{name}_each": side.each}
        return decisions | {"depth_parts": depth_parts}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        sizes = self.sizes(problem)
        space: dict[str, Sequence[int]] = {"slab_bytes": _SLAB_BYTES, "stages": list(PIPELINES)}
        for name, widest in zip(_SIDES, sizes.widest, strict=True):
            space[f"{name}_warps"] = [n for n in _WARPS if n * ROWS <= widest]
            space[f"{name}_each"] = [n for n in _EACH if n <= widest]
        return space | {"depth_parts": sizes.depth_parts}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        gpu, sizes, tile = Gpu.of(problem.target), self.sizes(problem), WarpTile.of(decisions)
        dtype = self.operand_type(problem)
        if not tile.fits(gpu, sizes, dtype, self._most_sums(problem)):
            return None
        return tile.footprints(gpu, sizes, dtype, decisions["depth_parts"], size)

    def tile_shape(self, decisions: Decisions) -> tuple[int, int]:
        tile = WarpTile.of(decisions)
        return tile.rows.width, tile.columns.width

    def pack(self, s: Schedule, operands: Sequence[Tensor]) -> None:
        precompute_column_sums(s)
        for operand in filter(s.is_constant, operands):
            pack_constant(s, operand, Layout.plain(operand.rank))

    def compute_tile(
        self,
        s: Schedule,
        product: ProductStages,
        loops: tuple[str, str, str],
        decisions: Decisions,
        x_is_rows: bool,
    ) -> None:
        (block, rows, columns), tile = loops, WarpTile.of(decisions)
        sides, name = (tile.rows, tile.columns), product.sums.name
        fragments.deal_sums(s, *fragments.deal_warps(s, rows, columns, sides)[1:])

        rows, columns = spread_tile(s, name, block, tile.rows.width, tile.columns.width)
        length = tile.slab_bytes // product.rows.dtype.size
        slabs, depth = step.split(s, s.nest(name).reduce_roots[0], length)
        warp, rows, columns = fragments.deal_warps(s, rows, columns, sides)
        arrange(s, name, [slabs, warp, rows, columns, depth])
        steps = fragments.multiply(s, rows, columns, depth)
        step.annotate(s, slabs, PIPELINES[tile.stages].name)
        for operand, side in zip((product.rows, product.columns), sides, strict=True):
            size, is_right = side.width * length, operand is product.columns
            fragments.feed(s, operand, steps, slabs, tile.warps, size, is_right)
