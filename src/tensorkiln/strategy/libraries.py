"""Finds the libraries that can solve a problem."""

from __future__ import annotations

from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target
from tensorkiln.graph.workload import Workload
from tensorkiln.offload.coverage import Coverage, coverage_of
from tensorkiln.targets.common.problem import Problem


def libraries_for(problem: Problem) -> list[str]:
    """Lists the target's libraries that can run the whole kernel in exactly these layouts."""
    layouts, target = problem.input_layouts + problem.output_layouts, problem.target
    found = {name: coverage_of(problem.workload, name, target) for name in target.libs}
    return [name for name, x in found.items() if isinstance(x, Coverage) and x.accepts(layouts)]


def required_coverage(workload: Workload, library: str, target: Target) -> Coverage:
    coverage = coverage_of(workload, library, target)
    if isinstance(coverage, str):
        raise TargetError(f"-libs={library} cannot run a kernel that it was given: {coverage}.")
    return coverage
