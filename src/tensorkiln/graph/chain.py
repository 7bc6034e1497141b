"""Describes a run of operators that an algorithm can compute in one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.graph.ir import Node
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.workload import Expression, Step, Workload

Condition: TypeAlias = Callable[[Mapping[str, Node]], bool]
"""Is given the node of each part of a chain, by the part's name."""


@dataclass(frozen=True)
class Chain:
    """Describes a run of operators, its parts, in which each feeds the next.

    Each part's first operand is the result of the part before, which nothing else reads.

    Elementwise nodes may follow any part. The first part is an anchor operator, and the others are
    anchor operators or reductions.
    """

    operators: Mapping[str, str]
    """The operator of each part, by the part's name and in order."""
    holds: Condition

    def where(self, condition: Condition) -> Chain:
        """Returns this chain with one more condition."""
        return Chain(self.operators, lambda parts: self.holds(parts) and condition(parts))

    def parts_of(self, workload: Workload, expression: Expression | None = None) -> dict[str, Step]:
        """Names the steps of a workload that was fused by this chain.

        It gives no parts if the operators or `holds` differ. It does not check that each part feeds
        the next, but relies on fusion to have joined them so.

        The steps are those of `expression`, or else of the workload's reference.
        """
        steps = zip(workload.body.nodes, (expression or workload.reference).steps, strict=True)
        found = {
            node: step for node, step in steps if node.op.kind in (Kind.ANCHOR, Kind.REDUCTION)
        }
        if [node.op.name for node in found] != list(self.operators.values()):
            return {}
        nodes = dict(zip(self.operators, found, strict=True))
        return {name: found[node] for name, node in nodes.items()} if self.holds(nodes) else {}
