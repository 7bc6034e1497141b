"""Algorithms for GPUs. They know a device only through `Gpu`."""

from tensorkiln.targets.gpu.attention import Attention
from tensorkiln.targets.gpu.contraction import Conv, Gemm
from tensorkiln.targets.gpu.generic import Generic
from tensorkiln.targets.gpu.stencil import Stencil

GPU_ALGORITHMS = (Generic(), Gemm(), Conv(), Stencil(), Attention())
