"""Puts the host program, the kernels and the weights together."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorkiln.base.target import Target
from tensorkiln.build.host import HostProgram
from tensorkiln.build.kernels import Kernel, support_code
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.ir.index import Symbol
from tensorkiln.runtime.manifest import Manifest, Package, TensorSpec


def assemble(
    graph: Graph,
    target: Target,
    program: HostProgram,
    host_code: bytes,
    kernels: Iterable[Kernel],
    limits: dict[str, int],
    progress: Callable[[int, int], None],
) -> Package:
    results = zip(graph.outputs, graph.output_names, program.output_slots, strict=True)
    manifest = Manifest(
        target=target.to_json(),
        architecture=target.cpu.architecture,
        cpu_features=target.cpu.features,
        threads=target.num_cores,
        inputs=tuple(
            TensorSpec(x.name or "", x.dtype.name, _shape(x), index_limit=limits.get(x.name or ""))
            for x in graph.inputs
        ),
        outputs=tuple(
            TensorSpec(name, x.dtype.name, _shape(x), slot=slot) for x, name, slot in results
        ),
        calls=tuple(program.calls),
        failures=tuple(program.failures),
        slots=program.memory.slots,
        arena_bytes=program.memory.arena.size,
        unplanned_bytes=program.memory.arena.requested,
    )
    objects = (support_code(target.cpu), host_code, *(kernel.code for kernel in kernels))
    return Package(manifest, objects, program.weights.pack(progress))


def _shape(value: Value) -> tuple[int | str, ...]:
    return tuple(
        extent
        if isinstance(extent, int)
        else extent.name
        if isinstance(extent, Symbol)
        else str(extent)
        for extent in value.shape
    )
