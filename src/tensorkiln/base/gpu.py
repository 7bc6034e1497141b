"""What a GPU target allows a kernel, and how much work it takes to fill the device."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.base.errors import TargetError

GPU_KINDS = ("opencl", "cuda")

_CUDA_PROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148}
"""Of the data-centre part. The other architectures come in many sizes."""
_TYPICAL_PROCESSORS = 32
_COMPUTE_CAPABILITY = 75, 76


@dataclass(frozen=True)
class Gpu:
    kind: str
    arch: str | None
    max_threads: int
    shared_bytes: int
    """Both are for one block of threads."""
    parameter_bytes: int
    processors: int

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
        )


def local_cuda_arch() -> str:
    """Asks the driver itself, so that naming a target needs no extra."""
    advice = "To compile for a GPU elsewhere, name it: 'cuda -arch=sm_90'."
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TargetError(f"This machine has no NVIDIA driver. {advice}") from None
    device, digits = ctypes.c_int(), (ctypes.c_int(), ctypes.c_int())
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    for digit, attribute in zip(digits, _COMPUTE_CAPABILITY, strict=True):
        status = status or driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device)
    if status:
        raise TargetError(f"The NVIDIA driver finds no GPU (error {status}). {advice}")
    return f"sm_{digits[0].value}{digits[1].value}"
