"""Schedules the parts of a product on tensor cores.

A block's threads copy slabs of both operands to shared memory, each warp loads fragments from
there, and multiplies them into a tile of sums that is spread over its lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tensorkiln.ir.expr import Call, Expr
from tensorkiln.ir.tensor import Indices, Stage, Tensor, compute, inlined
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.stages import arrange
from tensorkiln.targets.gpu.codegen.dialects import VECTOR_BYTES
from tensorkiln.targets.gpu.instructions import COLUMNS, DEPTH_BYTES, LANES, LOADS, PRODUCTS, ROWS
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import cooperate
from tensorkiln.targets.gpu.tiles import depth_major, is_read_along_depth
from tensorkiln.targets.gpu.vocabulary import SHARED, SPREAD, THREAD_X, WARP

QUAD = 4
"""So many neighbouring lanes share a row of a fragment."""
PAIR = COLUMNS // QUAD
"""A lane has so many neighbouring sums."""
_MOST_UNROLLED_TURNS = 8


class WarpSide(NamedTuple):
    warps: int
    each: int

    @property
    def width(self) -> int:
        return self.warps * self.each


def _narrow_element(x: Tensor) -> Expr | None:
    """Returns the element of a tensor as a 16-bit float, if it is only widened from one."""
    if not isinstance(stage := x.stage, Stage) or stage.reducer or x.dtype is not FLOAT32:
        return None
    value = inlined(stage.values[stage.outputs.index(x)])
    is_cast = isinstance(value, Call) and value.op == "cast"
    return value.operands[0] if is_cast and value.operands[0].dtype in (FLOAT16, BFLOAT16) else None


def float_type(operands: Sequence[Tensor], gpu: Gpu, insists_on_full: bool) -> DType | None:
    """Returns the type in which tensor cores may multiply these operands, if there is one."""
    if not gpu.has_tensor_cores or insists_on_full or any(x.dtype is not FLOAT32 for x in operands):
        return None
    stored, *others = {None if x is None else x.dtype for x in map(_narrow_element, operands)}
    return stored if stored and not others else FLOAT32 if gpu.is_fast else None


def in_type(x: Tensor, dtype: DType) -> Tensor:
    """Returns an operand in the type that `float_type` gave."""
    if dtype is x.dtype:
        return x

    def element(i: Indices) -> Expr:
        stored: Expr = inlined(x[i]).operands[0]
        return stored

    return compute(f"{x.name}_{dtype.name}", x.shape, element)


def slab_bytes(width: int, depth_bytes: int, dtype: DType) -> int:
    """Bounds the shared memory of a slab, whichever of its axes is padded."""
    return width * depth_bytes + VECTOR_BYTES * max(width, depth_bytes // dtype.size)


def deal_rows(s: Schedule, rows: str) -> tuple[str, str]:
    """Cuts a warp's rows into a loop over those that one lane has, and one over the quads."""
    return step.split(s, rows, LANES // QUAD, "pad")


def deal_sums(s: Schedule, rows: str, columns: str, run: int = PAIR) -> None:
    """Gives each lane the elements of a warp's tile that it holds as sums, as the innermost loops.

    A lane has runs of so many columns.
    """
    name, (own, quad) = s.owner(rows).name, deal_rows(s, rows)
    runs, element = step.split(s, columns, run, "pad")
    runs, member = step.split(s, runs, QUAD, "pad")
    arrange(s, name, [quad, member, own, runs, element])
    step.annotate(s, step.fuse(s, [quad, member]), THREAD_X.name)
    for loop in (own, runs):
        step.unroll(s, loop)
    step.vectorise(s, element)


def deal_warps(
    s: Schedule, rows: str, columns: str, sides: Sequence[WarpSide]
) -> tuple[str, str, str]:
    """Gives each warp a part of a block's tile. Returns its loop, and the part's two."""
    row_warps, rows = step.split(s, rows, sides[0].each, "pad")
    column_warps, columns = step.split(s, columns, sides[1].each, "pad")
    arrange(s, s.owner(rows).name, [row_warps, column_warps, rows, columns])
    step.annotate(s, warp := step.fuse(s, [row_warps, column_warps]), WARP.name)
    return warp, rows, columns


def multiply(s: Schedule, rows: str, columns: str, depth: str) -> str:
    """Makes a stage's loops over one warp's tile products. Returns the loop over their depth."""
    nest = s.owner(rows)
    left, right = (x.dtype for x in nest.inputs)
    steps, term = step.split(s, depth, DEPTH_BYTES // left.size)
    (rows, row), (columns, column) = step.split(s, rows, ROWS), step.split(s, columns, COLUMNS)
    arrange(s, nest.name, [steps, rows, columns, row, column, term])
    for loop in (steps, rows, columns):
        step.unroll(s, loop)
    step.tensorise(s, row, PRODUCTS[left, right].name)
    return steps


def feed(
    s: Schedule, operand: Tensor, steps: str, slabs: str, warps: int, size: int, is_right: bool
) -> None:
    """Brings an operand to the product that has the loop `steps`, through shared memory.

    So many warps copy `size` elements of it in each iteration of `slabs`.
    """
    reader = [s.owner(steps).name]
    slab = operand.name if operand.name in s.nests else step.cache_read(s, operand.name, reader)
    along_depth = is_read_along_depth(s, slab)
    is_transposed = not along_depth and is_right and (operand.dtype, "transposed") in LOADS
    side = "transposed" if is_transposed else "right" if is_right else "left"
    _load_fragments(s, step.cache_read(s, slab, reader), steps, side)

    step.compute_at(s, slab, slabs)
    if is_transposed:
        step.transform_layout(s, slab, str(depth_major(operand)))
    # Eight rows that are an odd number of vectors apart cover all the banks once.
    lanes = VECTOR_BYTES // operand.dtype.size
    step.store_at(s, slab, scope=SHARED.name, padding=[[operand.rank - 2, lanes]])
    loops = list(s.nest(slab).spatial_roots[-2:])[:: 1 if along_depth else -1]
    arrange(s, slab, loops)
    if along_depth or is_transposed:
        loops[-1], lane = step.split(s, loops[-1], lanes)
        step.vectorise(s, lane)
        size //= lanes
    turns = cooperate(s, loops, LANES, warps)
    if size <= _MOST_UNROLLED_TURNS * LANES * warps:
        step.unroll(s, turns)


def _load_fragments(s: Schedule, name: str, steps: str, side: str) -> None:
    nest = s.nest(name)
    step.compute_at(s, name, steps)
    step.store_at(s, name, scope=SPREAD.name)
    *_, across, depth = nest.spatial_roots
    loads, row = step.split(s, across, ROWS)
    arrange(s, name, [loads, row, depth])
    step.unroll(s, loads)
    step.tensorise(s, row, LOADS[nest.outputs[0].dtype, side].name)
