"""Puts the host program and the kernels together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.assemble.buffers.verifier import verify_buffers
from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.host import HostProgram
from tensorkiln.assemble.kernels import KernelRequest, device_support_code, support_code
from tensorkiln.assemble.threads import run_in_threads
from tensorkiln.assemble.versions import Versions
from tensorkiln.base.dtypes import Array
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.statements import emit_host
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.ir.index import Symbol
from tensorkiln.ir.printer import format_function
from tensorkiln.offload.registry import backend_for
from tensorkiln.runtime.abi import OPENMP
from tensorkiln.runtime.manifest import (
    DeviceEntry,
    DeviceProgram,
    Manifest,
    SharedLibrary,
    TensorSpec,
)
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.targets.kind import kind_of


@dataclass(frozen=True)
class Assembly:
    """Holds the parts of a package, and the host program that they were made from."""

    manifest: Manifest
    objects: tuple[bytes, ...]
    weights: Array
    program: HostProgram
    listings: dict[str, str]
    """Of the host program."""


def assemble(
    graph: Graph,
    target: Target,
    plan: BufferPlan,
    kernels: Mapping[KernelRequest, Kernel],
    versions: Versions,
    listings: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    with_weights: bool = True,
) -> Assembly:
    requests = plan.requests
    device_support = kind_of(target).device_support(target)
    with deep_recursion():
        program = HostProgram(graph, plan, kernels, versions, target, device_support is not None)
        verify_buffers(graph, plan, program.memory.allotments(), program.memory.mirrors.values())
        host_ir = emit_host(program.function, target.cpu)
        listed = {"loops": format_function(program.function)} if listings else {}
    slots = zip(program.output_slots, program.output_device_slots, strict=True)
    manifest = Manifest(
        target=target.to_json(),
        architecture=target.cpu.architecture,
        cpu_features=target.cpu.features,
        threads=target.num_cores,
        inputs=tuple(map(input_spec, graph.inputs)),
        outputs=tuple(
            TensorSpec(name, x.dtype.name, _shape(x), slot=slot, device_slot=other)
            for x, name, (slot, other) in zip(graph.outputs, graph.output_names, slots, strict=True)
        ),
        calls=tuple(program.calls),
        failures=tuple(program.failures),
        slots=program.memory.slots,
        arena_bytes=sum(space.arena.size for space in program.memory.spaces),
        unplanned_bytes=sum(space.arena.requested for space in program.memory.spaces),
        libraries=_shared_libraries(requests.values(), target),
        programs=tuple(_program(each, kernels[each]) for each in program.on_device),
        device_slots=tuple(sorted(program.memory.device_slots)),
        weight_starts=program.weights.starts() if target.has_device else (),
        transfers=tuple(program.memory.transfers),
        copies=(*plan.copies, *program.memory.copies),
        drives_device=device_support is not None,
        is_replayable=program.is_replayable,
    )
    code = (kernels[request].code for request in (*program.on_host, *program.on_device))
    openmp = any(library.soname == OPENMP for library in manifest.libraries)
    objects: list[bytes] = []

    def compile_glue() -> None:
        # The host program is straight-line code: optimising it would cost more than it could save.
        host = compile_ir(host_ir, target.cpu, False, listings)
        objects.extend((support_code(target.cpu, openmp), host.data))
        if device_support:
            objects.append(device_support_code(device_support, target.cpu))
        listed.update(host.listings)

    weights, packing = program.weights.packing() if with_weights else (np.zeros(0, np.uint8), [])
    run_in_threads([compile_glue, *packing], progress)
    return Assembly(manifest, (*objects, *code), weights, program, listed)


def _program(request: KernelRequest, kernel: Kernel) -> DeviceProgram:
    workload = request.problem.workload
    return DeviceProgram(
        tuple(DeviceEntry(x.name, x.threads, x.shared_bytes) for x in kernel.launches),
        pointers=1 + len(kernel.operands) + len(workload.reference.outputs),
        words=1 + len(request.problem.symbols),
        has_checks=bool(kernel.checks),
    )


def _shared_libraries(
    requests: Iterable[KernelRequest], target: Target
) -> tuple[SharedLibrary, ...]:
    used = {request.algorithm for request in requests if request.is_library}
    backends = (backend_for(name, target) for name in target.libs if name in used)
    return tuple({x.soname: x for each in backends for x in each.shared_libraries()}.values())


def input_spec(value: Value) -> TensorSpec:
    return TensorSpec(value.name or "", value.dtype.name, _shape(value))


def _shape(value: Value) -> tuple[int | str, ...]:
    return tuple(
        extent
        if isinstance(extent, int)
        else extent.name
        if isinstance(extent, Symbol)
        else str(extent)
        for extent in value.shape
    )
