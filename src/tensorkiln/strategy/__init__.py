"""For each kind of kernel and target: the algorithms, their estimates and their schedules."""

from tensorkiln.targets.common.algorithm import Algorithm
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.cpu import CPU_ALGORITHMS
from tensorkiln.targets.gpu import GPU_ALGORITHMS
from tensorkiln.targets.vta.gemm import VtaGemm

ALGORITHMS: dict[str, Algorithm] = {
    each.name: each for each in (*CPU_ALGORITHMS, *GPU_ALGORITHMS, VtaGemm())
}

__all__ = ["ALGORITHMS", "Algorithm", "Problem"]
