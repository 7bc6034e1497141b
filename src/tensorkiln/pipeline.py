"""The stages of a compile, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln.base.target import Target
from tensorkiln.build.host import HostProgram
from tensorkiln.build.kernels import KernelRequest, build_kernels, deep_recursion
from tensorkiln.build.package import assemble
from tensorkiln.codegen.llvm.statements import emit_host
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.frontend.importer import read_model
from tensorkiln.frontend.interface import Known
from tensorkiln.frontend.loading import LoadedModel, Source
from tensorkiln.graph.ir import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.verifier import verify
from tensorkiln.ir.printer import format_function
from tensorkiln.passes.fold_scales import fold_scales
from tensorkiln.passes.fuse import fuse
from tensorkiln.passes.index_limits import index_limits
from tensorkiln.passes.integer_layers import integer_layers
from tensorkiln.passes.recognise import recognise
from tensorkiln.passes.simplify import simplify
from tensorkiln.runtime.manifest import Package
from tensorkiln.strategy.select import select

Progress = Callable[[str, int, int], None]
"""Is told a stage, and how many of how many of its parts are done."""


def passes_for(target: Target) -> tuple[Callable[[Graph], Graph], ...]:
    return (
        simplify,
        recognise,
        integer_layers,
        fold_scales,  # After simplify, which clears the way between a layer and its scale.
        partial(fuse, cache_bytes=target.cpu.l2_bytes * target.cores // 2),
    )


@dataclass(frozen=True)
class Compiled:
    package: Package
    dumps: dict[str, str]


def compile_model(
    source: Source | LoadedModel,
    target: Target,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    known: Known | None = None,
    progress: Progress | None = None,
    dump: Collection[str] = (),
) -> Compiled:
    """`dump` names the listings to keep: `graph`, `loops`, `ll` and `asm`."""
    if progress:
        progress("Reading the model", 0, 1)
    graph, results = read_model(source, input_shapes, known)
    compiled = compile_graph(graph, target, progress=progress, dump=dump)
    manifest = replace(compiled.package.manifest, results=results)
    return replace(compiled, package=replace(compiled.package, manifest=manifest))


def compile_graph(
    graph: Graph, target: Target, *, progress: Progress | None = None, dump: Collection[str] = ()
) -> Compiled:
    report: Progress = progress or (lambda stage, done, total: None)
    limits = {value.name: rows for value, rows in index_limits(graph).items() if value.name}
    listings = any(kind != "graph" for kind in dump)

    passes = passes_for(target)
    for number, run_pass in enumerate(passes):
        report("Optimising the graph", number, len(passes))
        graph = run_pass(graph)
        verify(graph)
    with deep_recursion():
        graph, choices = select(graph, target)

    requests = {node: KernelRequest(*choice) for node, choice in choices.items()}
    kernels = build_kernels(list(requests.values()), listings, partial(report, "Compiling kernels"))
    program = HostProgram(graph, requests, kernels)
    # The host program is straight-line glue: optimising it would cost more than it could save.
    with deep_recursion():
        host = compile_ir(emit_host(program.function, target.cpu), target.cpu, False, listings)
    packing = partial(report, "Packing weights")
    package = assemble(graph, target, program, host.data, kernels.values(), limits, packing)

    dumps = {"graph": format_graph(graph)} if "graph" in dump else {}
    if listings:
        parts = [kernel.listings for kernel in kernels.values()]
        parts.append({"loops": format_function(program.function), **host.listings})
        dumps |= {kind: "\n".join(part[kind] for part in parts) for kind in dump if kind != "graph"}
    return Compiled(package, dumps)
