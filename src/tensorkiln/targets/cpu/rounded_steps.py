"""Holds the costs and the schedule steps that all products of rounded operands share."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32, INT16, INT32
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.ir.index import high, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ops.rounding import (
    CHUNK_SUMS,
    COLUMN_CODES,
    COLUMN_SCALES,
    ROW_CODES,
    ROW_SCALES,
    ROW_SQUARES,
    SCALED_SUMS,
    Chunks,
)
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.constants import stored_size
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.elements import map_inner, prepare_reduction
from tensorkiln.targets.cpu.instructions import DOT_PRODUCTS
from tensorkiln.targets.cpu.machine import Machine
from tensorkiln.targets.cpu.tiles import accumulate_tile

_WEIGHT_CYCLES = 0.4
_FEWEST_WEIGHTS = 1024
_CHUNK_CYCLES, _VECTOR_CYCLES = 20, 5
"""Rounding takes so long for each chunk of a row, and for each vector in it."""
_SCALING_STEPS = 4
"""Scaling a tile's sums takes as long as this many steps of its reduction."""
_ADDING_APART = 1.4
"""A step is this much slower if its products are added by a second instruction."""


def pair_product(target: Target) -> DotProduct | None:
    """Returns the CPU's instruction for products of 16-bit integers, if it has one."""
    pairs = (dot for dot in DOT_PRODUCTS if dot.operand_types == (INT16, INT16))
    return next((dot for dot in pairs if dot.runs_on(target.cpu)), None)


def rounded_arithmetic(problem: Problem) -> Arithmetic:
    return Arithmetic(INT16, INT32, pair_product(problem.target))


def may_round(problem: Problem) -> bool:
    """Says whether the target allows a product to be rounded, and its weights are known.

    Two computed operands are never rounded, since either may be a mask that mixes 1e9 with 1.
    Nor are weights that the model stores in fewer bits, which would grow.
    """
    weights, is_rounded = problem.anchors[0].operands[1], problem.has_anchors("rounded_matmul")
    return (
        problem.target.is_fast
        and pair_product(problem.target) is not None
        and weights.dtype is FLOAT32
        and problem.is_constant(weights)
        and high(product(weights.shape)) >= _FEWEST_WEIGHTS
        and (stored_size(problem.workload, weights) >= INT16.size or is_rounded)
    )


def weight_cycles(machine: Machine) -> float:
    """Estimates the time to bring a 16-bit weight from memory, while other cores fetch theirs."""
    return max(_WEIGHT_CYCLES, INT16.size / machine.streaming_rate)


def rounding_cycles(machine: Machine, chunks: Chunks) -> float:
    """Estimates the time to round one row."""
    return chunks.number * (_CHUNK_CYCLES + _VECTOR_CYCLES * chunks.length / machine.lanes(FLOAT32))


def reduction_steps(arithmetic: Arithmetic, chunks: Chunks) -> float:
    """Counts the steps of a float32 tile that take as long as a rounded tile's reduction."""
    steps = chunks.length / arithmetic.group * (_ADDING_APART if arithmetic.adds_apart else 1)
    return chunks.number * (steps + _SCALING_STEPS)


def pack_columns(s: Schedule, column_axis: int, width: int) -> None:
    """Has the weights rounded at compile time, into panels in the order that a tile reads."""
    rank = s.tensor(COLUMN_SCALES).rank
    step.precompute(s, COLUMN_SCALES, str(Layout.plain(rank).blocked(column_axis, width)))
    pairs = Layout.plain(rank + 1).blocked(column_axis, width).blocked(rank, 2)
    step.precompute(s, COLUMN_CODES, str(pairs))


def accumulate_chunks(
    s: Schedule, tiles: str, lanes: int, unroll: int, dot: DotProduct | None
) -> str:
    """Sums each chunk of a tile in registers, and scales it. Returns the innermost rolled loop."""
    chunk = accumulate_tile(s, SCALED_SUMS, tiles, lanes, 1)
    return accumulate_tile(s, CHUNK_SUMS, chunk, lanes, unroll, dot)


def schedule_rounding(s: Schedule, machine: Machine) -> Sequence[str]:
    """Rounds one chunk at a time. Returns the loops over the rows, and then that over chunks."""
    *outer, terms = s.nest(ROW_CODES).loops
    vector, lane = step.split(s, terms, machine.lanes(FLOAT32))
    step.partition(s, vector)
    step.vectorise(s, lane)
    lanes_stage = prepare_reduction(s, machine, ROW_SQUARES)
    for name in (ROW_SCALES, ROW_SQUARES):
        step.compute_at(s, name, outer[-1])
        step.store_at(s, name, scope="local")
    map_inner(s, machine, ROW_SQUARES, lanes_stage)
    return outer
