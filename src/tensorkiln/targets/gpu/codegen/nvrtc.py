"""Compiles CUDA C to a cubin, with no need for a driver or a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from tensorkiln.base.errors import InternalError, TargetError

_OPTIONS = (
    "--fmad=false",  # Only sums of products are fused, as on a CPU.
    "--ptxas-options=--verbose",
    # Its cache starts the driver, which does not survive a fork, and a hit has no report.
    "--no-cache",
    "--diag-suppress=177,550",  # Unused variables.
)


@dataclass(frozen=True)
class Cubin:
    data: bytes
    ptx: str
    report: str
    """What the assembler says of each kernel's registers and spills."""


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise TargetError(
            f"The target cuda needs NVRTC: pip install 'tensorkiln[cuda]'. ({error})"
        ) from None
    return nvrtc


def version_for(arch: str) -> str:
    """Returns NVRTC's version. Raises `TargetError` if it is missing or does not know `arch`."""
    (_, known), (_, major, minor) = _library().nvrtcGetSupportedArchs(), _library().nvrtcVersion()
    names = [f"sm_{number}" for number in known]
    if arch not in names:
        raise TargetError(f"NVRTC {major}.{minor} has no {arch}. It has {', '.join(names)}.")
    return f"{major}.{minor}"


def compile_cuda(source: str, arch: str) -> Cubin:
    nvrtc = _library()
    options = [text.encode() for text in (f"--gpu-architecture={arch}", *_OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        data = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise InternalError(f"NVRTC refused a kernel:\n{report}")
        return Cubin(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
