"""Defines the form that every algorithm gives a product.

It has three stages. `rows` and `columns` copy the two operands, so that a schedule can pack, stage
or inline either. `sums` multiplies them, with the rows and the columns as its last two axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.ir.index import Index, product, ravel, unravel, variable
from tensorkiln.ir.tensor import Stage, Tensor, stages_of
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import inline_all_but


class ProductStages(NamedTuple):
    sums: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def behind(cls, result: Tensor) -> ProductStages:
        """Finds the last sum over two operands that a tensor is computed from."""
        reductions = (x for x in stages_of([result]) if isinstance(x, Stage) and x.reducer)
        *_, sums = (stage for stage in reductions if len(stage.inputs) == 2)
        return cls(sums.outputs[0], *sums.inputs)


def can_flatten(shape: Sequence[Index]) -> bool:
    """Says whether one loop over these axes gives back its variable as their row-major position."""
    position = variable("position", product(shape)).value
    return ravel(unravel(position, shape), shape) == position


def has_work(problem: Problem) -> bool:
    """Says whether no operand or result of an anchor is known to be empty or to go unread."""
    if any(0 in x.shape for each in problem.anchors for x in each.operands + each.results):
        return False
    if not any(
        each.op.name in ("select", "and", "or") for each in problem.workload.reference.steps
    ):
        return True
    # A choice whose condition turns out to be constant drops its other side on inlining.
    expression = problem.workload.express()
    s = Schedule(expression.inputs, expression.outputs)
    results = [each.results[0].name for each in expression.anchors]
    inline_all_but(s, results)
    return all(name in s.nests for name in results)
