"""For each kind of kernel and target: the algorithms, their estimates and their schedules."""

from tensorkiln.strategy.algorithm import Algorithm
from tensorkiln.strategy.cpu import CPU_ALGORITHMS
from tensorkiln.strategy.problem import Problem

ALGORITHMS: dict[str, Algorithm] = {algorithm.name: algorithm for algorithm in CPU_ALGORITHMS}

__all__ = ["ALGORITHMS", "Algorithm", "Problem"]
