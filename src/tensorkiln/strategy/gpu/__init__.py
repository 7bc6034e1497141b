"""Algorithms for GPUs. They know a device only through `Gpu`."""

from tensorkiln.strategy.gpu.attention import Attention
from tensorkiln.strategy.gpu.contraction import Conv, Gemm
from tensorkiln.strategy.gpu.generic import Generic
from tensorkiln.strategy.gpu.stencil import Stencil

GPU_ALGORITHMS = (Generic(), Gemm(), Conv(), Stencil(), Attention())
