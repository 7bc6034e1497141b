"""Covers a sweep over entries with instructions, each of which has just two loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tensorkiln.runtime.devices.vta.isa import PIPELINE, MicroOp, VtaInstruction
from tensorkiln.targets.vta.nests import UNIT, Axis, merged

_INSTRUCTION_COST = 4
"""In micro-ops, which are a quarter of its size."""
_MOST_STRIDE = (1 << 16) - 1


def transfers(
    kind: VtaInstruction, axes: Sequence[Axis], sram: int, dram: int, has_data: bool
) -> Iterator[VtaInstruction]:
    """Yields the loads or stores that cover these axes.

    An instruction moves rows that are adjacent on the chip. Strides are SRAM's, then DRAM's.
    """
    rest = merged(axes)
    x = rest.pop(0) if rest and rest[0].strides == (1, 1) else UNIT
    is_dense = rest and rest[0].strides[0] == x.extent and rest[0].strides[1] <= _MOST_STRIDE
    y = rest.pop(0) if is_dense else UNIT
    for position in itertools.product(*(range(axis.extent) for axis in rest)):
        steps = list(zip(position, rest, strict=True))
        first, source = (sum(n * axis.strides[side] for n, axis in steps) for side in (0, 1))
        if has_data and all(axis.before <= n < axis.extent - axis.after for n, axis in steps):
            yield replace(
                kind,
                sram_base=sram + first,
                dram_base=dram + source + y.before * y.strides[1] + x.before,
                y_size=y.extent - y.before - y.after,
                x_size=x.extent - x.before - x.after,
                x_stride=y.strides[1],
                y_pad_0=y.before,
                y_pad_1=y.after,
                x_pad_0=x.before,
                x_pad_1=x.after,
            )
        else:
            yield replace(kind, sram_base=sram + first, x_size=x.extent * y.extent, y_pad_0=1)


def computations(
    kind: VtaInstruction, axes: Sequence[Axis], starts: Sequence[int], capacity: int
) -> Iterator[tuple[VtaInstruction, tuple[MicroOp, ...]]]:
    """Yields the GEMM or ALU instructions that cover these axes, each with its micro-ops.

    Strides are the destination's, the source's and the weights'.
    """
    padded = tuple(Axis(axis.extent, (*axis.strides, 0, 0)[:3]) for axis in axes)
    outer, inner, runs = _micro_kernels(padded, MicroOp(*starts), capacity)
    factors = {
        f"{operand}_factor_{name}": stride
        for name, axis in (("out", outer), ("in", inner))
        for operand, stride in zip(MicroOp._fields, axis.strides, strict=True)
    }
    for run in runs:
        yield replace(kind, iter_out=outer.extent, iter_in=inner.extent, **factors), run


@lru_cache(maxsize=1024)
def _micro_kernels(
    axes: tuple[Axis, ...], start: MicroOp, capacity: int
) -> tuple[Axis, Axis, list[tuple[MicroOp, ...]]]:
    """Picks an instruction's outer and inner loops, and covers the rest with runs of micro-ops.

    The instruction's loops never come back to a destination, so sums are left to micro-ops.
    """
    summed = [axis for axis in merged(axes) if not axis.strides[0]]
    spatial = [axis for axis in merged(axes) if axis.strides[0]]
    terms, results = (math.prod(axis.extent for axis in each) for each in (summed, spatial))

    def run_length(chosen: Sequence[Axis]) -> int:
        distinct = results // math.prod(axis.extent for axis in chosen)
        return min(distinct if distinct < PIPELINE else distinct * terms, capacity)

    def cost(chosen: Sequence[Axis]) -> float:
        count = terms * results / math.prod(axis.extent for axis in chosen)
        return count + _INSTRUCTION_COST * count / run_length(chosen)

    chosen = min((x for n in range(3) for x in itertools.combinations(spatial, n)), key=cost)
    ops = [start]
    for axis in (*summed, *(axis for axis in spatial if axis not in chosen)):
        ops = [
            MicroOp(*(index + n * stride for index, stride in zip(op, axis.strides, strict=True)))
            for op in ops
            for n in range(axis.extent)
        ]
    inner, outer, *_ = (*chosen, UNIT, UNIT)
    length = run_length(chosen)
    return outer, inner, [tuple(ops[at : at + length]) for at in range(0, len(ops), length)]
