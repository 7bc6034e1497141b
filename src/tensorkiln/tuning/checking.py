"""Compares a kernel's results with those of its workload, unscheduled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.base.dtypes import INT16, Array, dtype_of
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import FAST_TOLERANCE
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.rounding import restored_rows
from tensorkiln.targets.common.problem import Problem

RTOL, ATOL = 1e-3, 2e-3
_MOST_TIES = 1e-3
"""The share of elements that may lie so near a rounding boundary that they fall either way."""
_MOST_ROUNDED_TIES = 0.1
"""That share for a product whose operands were rounded to 16 bits."""


def unscheduled(workload: Workload, target: Target) -> KernelRequest:
    """Requests a workload's definition as plain loops, in plain layouts, on the target's CPU."""
    expression = workload.reference
    sides = (expression.inputs, expression.outputs)
    layouts = (tuple(Layout.plain(tensor.rank) for tensor in side) for side in sides)
    return KernelRequest(Problem(workload, target.host, *layouts), "generic", "[]")


def unfit_baseline(expected: Sequence[Array]) -> str | None:
    """Says why a baseline's results cannot serve, if most of one output is not finite.

    Two results that are both NaN agree, and show nothing.
    """
    for number, array in enumerate(expected):
        if dtype_of(array.dtype).is_float:
            bad = np.count_nonzero(~np.isfinite(array.astype(np.float64)))
            if 2 * bad > array.size:
                return f"the baseline's output {number} is mostly not finite: {bad:,} values"
    return None


@dataclass(frozen=True)
class Tolerance:
    rtol: float = RTOL
    atol: float = ATOL

    def mismatch(
        self, request: KernelRequest, actual: Sequence[Array], expected: Sequence[Array]
    ) -> str | None:
        """Says how a kernel's results differ from the expected ones by too much, if they do."""
        last = request.problem.workload.reference.steps[-1]
        if last.op.name == "round_rows":  # Other codes may stand for much the same numbers.
            depth = last.operands[0].shape[-1]
            actual, expected = ([_restored(codes, depth)] for (codes,) in (actual, expected))
        for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
            wrong = self._wrong(found, wanted, request)
            if count := np.count_nonzero(wrong):
                first = tuple(int(index) for index in np.argwhere(wrong)[0])
                return (
                    f"{count:,} of {wanted.size:,} values of output {number} differ, the first at "
                    f"{list(first)}: {found[first]} in place of {wanted[first]}"
                )
        return None

    def _wrong(self, found: Array, wanted: Array, request: KernelRequest) -> Array:
        dtype, is_rounded = dtype_of(wanted.dtype), request.rounds_operands
        if dtype.is_float:
            wide = found.astype(np.float64), wanted.astype(np.float64)
            largest = np.abs(wide[1]).max(initial=0, where=np.isfinite(wide[1]))
            atol = self.atol + FAST_TOLERANCE * largest * is_rounded
            wrong = ~np.isclose(*wide, rtol=self.rtol, atol=atol, equal_nan=True)
        else:
            wrong = found.view(f"u{found.itemsize}") != wanted.view(f"u{wanted.itemsize}")
        is_coarse = dtype.is_integer or dtype.is_narrow
        has_ties = is_coarse and _rounds_float_sums(request.problem.workload)
        if has_ties and _are_ties(
            found, wanted, wrong, _MOST_ROUNDED_TIES if is_rounded else _MOST_TIES
        ):
            return np.zeros_like(wrong)
        return np.asarray(wrong)


def _restored(codes: Array, depth: Index) -> Array:
    tensor = Tensor("codes", codes.shape, INT16)
    return evaluate([restored_rows(tensor, depth)], {tensor: codes})[0]


def _are_ties(found: Array, wanted: Array, wrong: Array, share: float) -> bool:
    if np.count_nonzero(wrong) > share * wanted.size:
        return False
    codes = f"i{wanted.itemsize}" if dtype_of(wanted.dtype).is_float else wanted.dtype
    steps = found[wrong].view(codes).astype(np.int64) - wanted[wrong].view(codes).astype(np.int64)
    return bool(np.all(np.abs(steps) == 1))


def _rounds_float_sums(workload: Workload) -> bool:
    """Says whether a float sum, which a schedule may reorder, is then rounded to a coarser type."""
    summed = set[object]()
    for step in workload.reference.steps:
        is_sum = (
            step.op.kind in (Kind.ANCHOR, Kind.REDUCTION) and step.attributes.get("op") != "max"
        )
        follows = not summed.isdisjoint(step.operands)
        if follows and step.op.name in ("quantise", "cast", "round"):
            return True
        if follows or (is_sum and step.results[0].dtype.is_float):
            summed.update(step.results)
    return False
