"""Describes what a GPU target allows a kernel, and how much work it takes to fill the device."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.base.target import Target

_CUDA_PROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148}
"""Of the data-centre part. The other architectures come in many sizes."""
_TYPICAL_PROCESSORS = 32
_OPENCL_BUFFER_BYTES = 128 << 20


@dataclass(frozen=True)
class Gpu:
    """Holds a GPU's limits and its number of processors."""

    kind: str
    arch: str | None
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
        return cls(
            kind,
            arch,
            options.get("max-threads-per-block", 1024 if is_cuda else 256),
            options.get("max-shared-memory-per-block", (48 if is_cuda else 32) << 10),
            4096 if is_cuda else 1024,
            _CUDA_PROCESSORS.get(arch or "", _TYPICAL_PROCESSORS),
            None if is_cuda else _OPENCL_BUFFER_BYTES,
        )
