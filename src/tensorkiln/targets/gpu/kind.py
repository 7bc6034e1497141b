"""Defines the targets `opencl` and `cuda`, which share their algorithms and their emitter."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import TargetError
from tensorkiln.base.interpreter import run_module
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import (
    CPU_OPTIONS,
    OptionReaders,
    read_count,
    read_name,
    read_names,
)
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.ir.index_json import index_to_json
from tensorkiln.ir.loops import Function
from tensorkiln.passes.half_operands import half_operands
from tensorkiln.runtime.devices.cuda_code import CudaCode
from tensorkiln.targets.common.algorithm import Algorithm
from tensorkiln.targets.common.kernel import Kernel, KernelLaunch, checks_of
from tensorkiln.targets.gpu.attention import GpuAttention
from tensorkiln.targets.gpu.codegen import nvrtc
from tensorkiln.targets.gpu.codegen.dialects import VECTOR
from tensorkiln.targets.gpu.codegen.statements import emit_source
from tensorkiln.targets.gpu.cuda_support import cuda_support_ir
from tensorkiln.targets.gpu.generic import GpuGeneric
from tensorkiln.targets.gpu.layers import CONV, MATMUL
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.stencil import GpuStencil
from tensorkiln.targets.gpu.thread_products import ThreadProduct
from tensorkiln.targets.gpu.vocabulary import CUDA_VOCABULARY, VOCABULARY
from tensorkiln.targets.gpu.warp_attention import WarpAttention
from tensorkiln.targets.gpu.warp_products import WarpProduct
from tensorkiln.targets.kind import DeviceMemory, TargetKind

_SEQUENTIAL = {
    "top_k": "sorting",
    "unique": "sorting",
    "true_positions": "a data-dependent shape",
    "suppress_overlaps": "a data-dependent shape",
}
"""The operators that take their steps one after another, and what each of them is."""


class GpuKind(TargetKind):
    options: ClassVar[OptionReaders] = {
        "device": read_name,
        "libs": read_names,
        "max-shared-memory-per-block": partial(read_count, 16 << 10, 1 << 20),
        "max-threads-per-block": partial(read_count, 32, 1024),
        "mtriple": read_name,
        "precision": CPU_OPTIONS["precision"],
    }
    algorithms: Sequence[Algorithm] = (
        GpuGeneric(),
        ThreadProduct(MATMUL),
        ThreadProduct(CONV),
        GpuStencil(),
        GpuAttention(),
    )
    view_alignment = 16  # Four floats are loaded at once.
    vocabulary = VOCABULARY

    def emit(self, function: Function, target: Target, listings: bool) -> Kernel:
        """Prints a kernel's source.

        OpenCL has no portable binary, so its source is compiled when the package is loaded.
        """
        emitted = emit_source(function, Gpu.of(target))
        return Kernel(
            emitted.text.encode(),
            {"source": emitted.text},
            shared_bytes=index_to_json(emitted.workspace),
            checks=checks_of(emitted.checks),
            launches=[
                KernelLaunch(entry.name, index_to_json(blocks), entry.threads, entry.shared_bytes)
                for entry, blocks in zip(emitted.entries, emitted.blocks, strict=True)
            ],
        )

    def memory(self, target: Target) -> DeviceMemory:
        return DeviceMemory(buffer_bytes=Gpu.of(target).buffer_bytes)

    def vector_lanes(self, dtype: DType, target: Target) -> int:
        return VECTOR

    def refuse_node(self, node: Node, target: Target) -> str | None:
        return _SEQUENTIAL.get(node.op.name)


def _read_arch(option: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("sm_[1-9][0-9]{1,2}", value):
        raise TargetError(f"The target option -{option} takes a name like sm_90, not {value!r}.")
    return value


class CudaKind(GpuKind):
    options: ClassVar[OptionReaders] = {
        **GpuKind.options,
        "arch": _read_arch,
    }
    algorithms = *GpuKind.algorithms, WarpProduct(MATMUL), WarpProduct(CONV), WarpAttention()
    vocabulary = CUDA_VOCABULARY

    def canonical(self, options: dict[str, Any]) -> dict[str, Any]:
        return options if "arch" in options else {**options, "arch": _local_cuda_arch()}

    def emit(self, function: Function, target: Target, listings: bool) -> Kernel:
        source = super().emit(function, target, listings)
        cubin = nvrtc.compile_cuda(source.code.decode(), target.to_json()["arch"])
        report = "".join(f"// {line}\n" for line in cubin.report.splitlines())
        code = CudaCode(cubin.data, cubin.ptx.encode()).to_bytes()
        return replace(source, code=code, listings=source.listings | {"asm": report + cubin.ptx})

    def device_support(self, target: Target) -> str:
        return cuda_support_ir(target.cpu)

    def for_half_model(self, graph: Graph, target: Target, wide: Set[str]) -> Graph:
        return half_operands(graph, wide) if Gpu.of(target).has_tensor_cores else graph

    def toolchain(self, target: Target) -> str:
        return f" NVRTC {nvrtc.version_for(target.to_json()['arch'])}"


@cache
def _local_cuda_arch() -> str:
    """Asks the driver for the GPU's architecture, in another process.

    A process that has started the driver cannot fork and use it.
    """
    probe = run_module("tensorkiln.targets.gpu.cuda_probe")
    if probe.returncode:
        reason = probe.stderr.strip() or "The NVIDIA driver crashed."
        raise TargetError(f"{reason} To compile for a GPU elsewhere, name it: 'cuda -arch=sm_90'.")
    return probe.stdout.strip()


OPENCL, CUDA = GpuKind(), CudaKind()
