"""The operators that the host runs for a GPU. Each takes its steps one after another."""

from __future__ import annotations

from tensorkiln.base.gpu import GPU_KINDS
from tensorkiln.graph.workload import Expression
from tensorkiln.schedule import Schedule
from tensorkiln.strategy.algorithm import Algorithm, Decisions
from tensorkiln.strategy.problem import Problem

HOST_OPERATORS = {
    "top_k": "sorting",
    "unique": "sorting",
    "true_positions": "a data-dependent shape",
    "suppress_overlaps": "a data-dependent shape",
}


def host_reason(problem: Problem) -> str | None:
    """These are never fused, so they take nothing else to the host."""
    steps = problem.workload.reference.steps
    return next((HOST_OPERATORS[x.op.name] for x in steps if x.op.name in HOST_OPERATORS), None)


class OnHost(Algorithm):
    name = "host"
    target_kinds = GPU_KINDS

    def applies(self, problem: Problem) -> bool:
        return host_reason(problem) is not None

    def on_host_because(self, problem: Problem) -> str | None:
        return host_reason(problem)

    def estimate(self, problem: Problem) -> float:
        return 1

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        """They are written as loops already."""
