"""Algorithms for CPUs. They know a processor only through `Machine`."""

from tensorkiln.targets.cpu.attention import Attention
from tensorkiln.targets.cpu.bands import Bands
from tensorkiln.targets.cpu.direct_conv import DirectConv
from tensorkiln.targets.cpu.gemm import Gemm
from tensorkiln.targets.cpu.generic import Generic
from tensorkiln.targets.cpu.stencil import Stencil
from tensorkiln.targets.cpu.winograd import Winograd

CPU_ALGORITHMS = (
    Generic(),
    Gemm(),
    DirectConv(),
    Stencil(),
    Winograd(2),
    Winograd(4),
    Attention(),
    Bands(),
)
