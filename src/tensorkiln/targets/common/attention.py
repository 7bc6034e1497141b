"""Finds attention: a softmax over the rows of a product, as the left side of another product.

Whatever scales or masks the rows is elementwise, so it makes no difference how that is spelled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tensorkiln.base.target import Target
from tensorkiln.graph.chain import Chain
from tensorkiln.graph.ir import Node
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression, Step
from tensorkiln.ir.index import product
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.common.algorithm import Algorithm
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work


def _mixes_rows(parts: Mapping[str, Node]) -> bool:
    (logits,), (mixed,) = parts["softmax"].inputs, parts["mixing"].outputs
    return (
        logits.dtype.is_float
        and parts["softmax"].attributes["axes"] == (logits.rank - 1,)
        and mixed.shape[:-1] == logits.shape[:-1]
        and mixed.dtype is parts["scoring"].outputs[0].dtype
    )


_CHAIN = Chain({"scoring": "matmul", "softmax": "softmax", "mixing": "matmul"}, _mixes_rows)


class AttentionParts(NamedTuple):
    scoring: Step
    softmax: Step
    mixing: Step

    @classmethod
    def of(cls, problem: Problem, expression: Expression | None = None) -> AttentionParts:
        return cls(**_CHAIN.parts_of(problem.workload, expression))

    @property
    def products(self) -> tuple[Step, Step]:
        return self.scoring, self.mixing

    @property
    def heads(self) -> tuple[Tensor, Tensor]:
        """Gives the queries and the values, whose last axes are the sizes of a head."""
        return self.scoring.operands[0], self.mixing.operands[1]

    @property
    def typical_terms(self) -> int:
        """Counts the terms of both products, for estimates."""
        return sum(
            typical(product(each.results[0].shape) * each.operands[0].shape[-1])
            for each in self.products
        )


def as_one_expression(
    problem: Problem, build: Callable[[AttentionParts], Tensor]
) -> Mapping[str, Compute]:
    """Returns the alternatives with which `build` makes the result from the three parts."""
    reference, steps = AttentionParts.of(problem), list[Step]()

    def recorded(like: Step, *operands: Tensor) -> Tensor:
        result = like.op.compute(*operands, **like.attributes)
        assert isinstance(result, Tensor)
        steps.append(replace(like, operands=operands, results=(result,)))
        return result

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        """Leaves the first product as it is. The second stands for all three parts."""
        if not steps:
            return recorded(reference.scoring, a, b)
        recorded(reference.mixing, a, b)
        return build(AttentionParts(*steps))

    return {"matmul": matmul, "softmax": lambda x, axes: recorded(reference.softmax, x)}


class FusedAttention(Algorithm):
    """Computes all of attention in one kernel."""

    def patterns(self, target: Target) -> list[Chain]:
        return [_CHAIN]

    def applies(self, problem: Problem) -> bool:
        return bool(_CHAIN.parts_of(problem.workload)) and has_work(problem)
