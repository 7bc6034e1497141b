"""What a GPU target allows a kernel, and how much work it takes to fill the device."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from tensorkiln.base.errors import TargetError
from tensorkiln.base.interpreter import python_command, python_environment

GPU_KINDS = ("opencl", "cuda")

_CUDA_PROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148}
"""Of the data-centre part. The other architectures come in many sizes."""
_TYPICAL_PROCESSORS = 32
_OPENCL_BUFFER_BYTES = 128 << 20


@dataclass(frozen=True)
class Gpu:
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
    def of(cls, kind: str, options: Mapping[str, Any]) -> Gpu:
        """Without options, the limits are those that every device of the kind meets."""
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


@cache
def local_cuda_arch() -> str:
    """Asks the driver in another process, as one that has started it cannot fork and use it."""
    probe = subprocess.run(
        python_command("tensorkiln.base.cuda_probe"),
        env=python_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if probe.returncode:
        reason = probe.stderr.strip() or "The NVIDIA driver crashed."
        raise TargetError(f"{reason} To compile for a GPU elsewhere, name it: 'cuda -arch=sm_90'.")
    return probe.stdout.strip()
