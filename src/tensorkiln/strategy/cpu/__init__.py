"""Algorithms for CPUs. They know a processor only through `Machine`."""

from tensorkiln.strategy.cpu.attention import Attention
from tensorkiln.strategy.cpu.bands import Bands
from tensorkiln.strategy.cpu.direct_conv import DirectConv
from tensorkiln.strategy.cpu.gemm import Gemm
from tensorkiln.strategy.cpu.generic import Generic
from tensorkiln.strategy.cpu.stencil import Stencil
from tensorkiln.strategy.cpu.winograd import Winograd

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
