"""For each kind of kernel and target: the algorithms, their estimates and their schedules."""

from tensorkiln.strategy.algorithm import Algorithm
from tensorkiln.strategy.cpu import CPU_ALGORITHMS
from tensorkiln.strategy.gpu import GPU_ALGORITHMS
from tensorkiln.strategy.problem import Problem
from tensorkiln.strategy.vta.gemm import VtaGemm

ALGORITHMS: dict[str, Algorithm] = {
    each.name: each for each in (*CPU_ALGORITHMS, *GPU_ALGORITHMS, VtaGemm())
}

__all__ = ["ALGORITHMS", "Algorithm", "Problem"]
