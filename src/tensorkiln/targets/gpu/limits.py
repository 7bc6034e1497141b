"""Describes what a GPU target allows a kernel, and how much work it takes to fill the device."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, DType
from tensorkiln.base.target import Target
from tensorkiln.targets.gpu.instructions import OLDEST_ARCH

_CUDA_PROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148}
"""Of the data-centre part. The other architectures come in many sizes."""
_TYPICAL_PROCESSORS = 32
_CUDA_SHARED_BYTES = 99 << 10
"""What every GPU from sm_80 on gives a block, so that a newer one can load the package."""
_OLD_CUDA_SHARED_BYTES, _OPENCL_SHARED_BYTES = 64 << 10, 32 << 10
_OPENCL_BUFFER_BYTES = 128 << 20


@dataclass(frozen=True)
class Gpu:
    """Holds a GPU's limits and its number of processors."""

    kind: str
    generation: int
    """The number of a CUDA architecture, or 0."""
    is_fast: bool
    max_threads: int
    shared_bytes: int
    """Both are for one block of threads."""
    parameter_bytes: int
    processors: int
    buffer_bytes: int | None
    """The largest allocation that every device allows, if any limits that below its memory."""

    @classmethod
    def of(cls, target: Target) -> Gpu:
        """Reads a target's limits, which default to those that every device of the kind meets."""
        kind, options = target.kind, target.to_json()
        is_cuda, arch = kind == "cuda", options.get("arch")
        generation = int(arch.removeprefix("sm_")) if arch else 0
        cuda_shared = _CUDA_SHARED_BYTES if generation >= OLDEST_ARCH else _OLD_CUDA_SHARED_BYTES
        shared = cuda_shared if is_cuda else _OPENCL_SHARED_BYTES
        return cls(
            kind,
            generation,
            target.is_fast,
            options.get("max-threads-per-block", 1024 if is_cuda else 256),
            options.get("max-shared-memory-per-block", shared),
            4096 if is_cuda else 1024,
            _CUDA_PROCESSORS.get(arch or "", _TYPICAL_PROCESSORS),
            None if is_cuda else _OPENCL_BUFFER_BYTES,
        )

    @property
    def has_warps(self) -> bool:
        return self.generation > 0

    @property
    def has_tensor_cores(self) -> bool:
        return self.generation >= OLDEST_ARCH

    @property
    def copies_in_background(self) -> bool:
        return self.generation >= OLDEST_ARCH

    @property
    def native(self) -> list[DType | str]:
        """Lists the narrow types that it converts, and the functions that it approximates."""
        if not self.generation:
            return []
        types: list[DType | str] = [FLOAT16, *[BFLOAT16] * (self.generation >= OLDEST_ARCH)]
        return types + ["decay"] * self.is_fast
