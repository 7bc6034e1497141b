"""Provides the code with which a package drives an NVIDIA GPU itself, from `cuda_support.ll`."""

from __future__ import annotations

from importlib.resources import files
from string import Template

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Module
from tensorkiln.runtime import abi
from tensorkiln.runtime.devices import cuda_abi
from tensorkiln.runtime.devices.driver import POISON

DRIVER_CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_NOT_READY": 600,
    "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": 1,
    "CU_STREAM_PER_THREAD": cuda_abi.PER_THREAD_STREAM,
}
"""By their names in cuda.h."""

_SPIN_NANOSECONDS = 20_000_000
"""The driver's own waits spin too. After so long, a nap adds less than a hundredth."""
_NAP_MICROSECONDS = 100
_LAUNCHES_PER_PACE = 512
"""A call queues at most twice so many. A loop could otherwise queue hours of work."""


def cuda_support_ir(cpu: Cpu) -> str:
    names = (
        *(abi.Context, abi.Request, cuda_abi.Queue, cuda_abi.QueueFault),
        *(cuda_abi.CapturedGraph, cuda_abi.ProgramRecord),
    )
    module = Module(cpu)
    module.definitions.append(
        Template(files(__package__).joinpath("cuda_support.ll").read_text()).substitute(
            {member.name: member.value for each in names for member in each},
            **DRIVER_CONSTANTS,
            STOPPED=abi.STOPPED,
            DEVICE_FAILED=abi.DEVICE_FAILED,
            DETAIL_WORDS=abi.DETAIL_WORDS,
            STATUS_BYTES=8 * (1 + abi.DETAIL_WORDS),
            ALIGNMENT_MASK=abi.ALIGNMENT - 1,
            POISON=POISON,
            RUNS_IN_FLIGHT=cuda_abi.RUNS_IN_FLIGHT,
            UNCAPTURABLE=cuda_abi.UNCAPTURABLE,
            SPIN_NANOSECONDS=_SPIN_NANOSECONDS,
            NAP_MICROSECONDS=_NAP_MICROSECONDS,
            LAUNCHES_PER_PACE=_LAUNCHES_PER_PACE,
        )
    )
    return module.text()
