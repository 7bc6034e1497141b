"""The stages of a compile, in order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln.assemble.kernels import (
    Kernel,
    KernelRequest,
    attempt_kernels,
    build_kernels,
    deep_recursion,
    toolchain_of,
)
from tensorkiln.assemble.package import assemble, input_spec
from tensorkiln.base.directions import NO_DIRECTIONS, Directions
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import within_memory
from tensorkiln.base.target import Target
from tensorkiln.database.advice import Advice, Pick
from tensorkiln.database.store import Database
from tensorkiln.frontend.importer import Imported, read_model
from tensorkiln.frontend.interface import Known, metadata_of
from tensorkiln.frontend.loading import LoadedModel, Source, load_model
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.verifier import verify
from tensorkiln.offload.partition import Placement, partition
from tensorkiln.offload.registry import backends_of
from tensorkiln.passes.channel_orders import channel_orders
from tensorkiln.passes.fold_scales import fold_scales
from tensorkiln.passes.index_limits import index_limits
from tensorkiln.passes.integer_layers import integer_layers
from tensorkiln.passes.recognise import recognise
from tensorkiln.passes.simplify import simplify
from tensorkiln.quantise.calibration import Feeds, calibration_feeds
from tensorkiln.quantise.rewriting import quantise
from tensorkiln.runtime.feeds import open_inputs
from tensorkiln.runtime.manifest import (
    KernelCall,
    Package,
    QuantisedLayer,
    ResultSpec,
    StoredArray,
    TensorSpec,
)
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.signature import InputShapes
from tensorkiln.strategy.devices import Ranges, fuse_and_place, require_device_work
from tensorkiln.strategy.directions import resolve
from tensorkiln.strategy.select import Choice, Selection, candidates, select

Progress = Callable[[str, int, int], None]
"""Is told a stage, and how many of how many of its parts are done."""

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    channel_orders,
    simplify,
    recognise,
    integer_layers,
    fold_scales,  # After simplify, which clears the way between a layer and its scale.
)


def quietly(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Compiled:
    package: Package
    dumps: dict[str, str]
    selection: Selection
    launches: tuple[tuple[Node, KernelRequest], ...]
    """The node and the kernel behind each of the manifest's `calls`."""
    placements: tuple[Placement, ...] = ()
    """What the partitioner decided for each node, if it ran."""


@dataclass(frozen=True)
class Prepared:
    graph: Graph
    """Optimised. Where the device has only a part of it, its kernels are formed and placed."""
    inputs: tuple[TensorSpec, ...]
    results: tuple[ResultSpec, ...]
    dimension_names: Mapping[str, str]
    quantised: tuple[QuantisedLayer, ...]


def compile_model(
    source: Source | LoadedModel,
    target: Target,
    input_shapes: InputShapes | None = None,
    *,
    known: Known | None = None,
    directions: Directions = NO_DIRECTIONS,
    database: Database | None = None,
    progress: Progress = quietly,
    dump: Collection[str] = (),
) -> Compiled:
    """`dump` names the listings to keep: `graph`, `loops`, `source`, `ll` and `asm`."""
    toolchain_of(target)  # A tool or a library that is missing is reported before any work is done.
    backends_of(target)
    loaded = load_model(source)
    model = prepare_model(loaded, target, input_shapes, known, directions, progress)
    compiled = compile_graph(model.graph, target, database=database, progress=progress, dump=dump)
    manifest = replace(
        compiled.package.manifest,
        inputs=model.inputs,
        outputs=tuple(_named(x, model.dimension_names) for x in compiled.package.manifest.outputs),
        results=model.results,
        metadata=metadata_of(loaded.proto),
        quantised=model.quantised,
    )
    problems = (request.problem for _, request in compiled.launches)
    is_untuned = all(call.chosen_by == "estimate" for call in manifest.calls)
    if (
        database
        and is_untuned
        and not any(database.records_of(x.workload, x.target) for x in problems)
    ):
        warnings.warn(
            f"No kernel has a record in {database.folder}. Records serve the target, and the "
            "input shapes, that they were tuned for.",
            stacklevel=2,
        )
    return replace(compiled, package=replace(compiled.package, manifest=manifest))


@within_memory("read the model")
def prepare_model(
    source: Source | LoadedModel,
    target: Target,
    input_shapes: InputShapes | None = None,
    known: Known | None = None,
    directions: Directions = NO_DIRECTIONS,
    progress: Progress = quietly,
) -> Prepared:
    """The stages that no database has a say in."""
    progress("Reading the model", 0, 1)
    loaded = load_model(source)
    imported = read_model(loaded, input_shapes, known)
    ranges, stays_float = resolve(directions, loaded, target)
    feeds = []
    if directions.calibration is not None:
        feeds = calibration_feeds(directions.calibration, input_specs(imported))
        if target.vta and open_inputs(input_specs(imported), {}):  # Its streams have fixed sizes.
            shapes = {name: array.shape for name, array in feeds[0].items()}
            imported = read_model(loaded, shapes, known)
            feeds = calibration_feeds(feeds, input_specs(imported))
    graph, quantised = optimise(imported.graph, progress), tuple[QuantisedLayer, ...]()
    if feeds:
        progress("Calibrating", 0, 1)
        graph, quantised = quantise(graph, feeds, stays_float, _runner)
    if target.vta or directions.annotates:
        graph = form_kernels(graph, target, ranges)
        require_device_work(graph, target)
    return Prepared(
        graph, input_specs(imported), imported.results, imported.dimension_names, quantised
    )


def _runner(graph: Graph) -> Callable[[Feeds], Sequence[Array]]:
    """Calibration runs here, whatever the target, so that every target gets the same graph."""
    return Model(compile_graph(graph, Target()).package).run


def input_specs(imported: Imported) -> tuple[TensorSpec, ...]:
    """Describes the inputs, with their defaults and the limits of those that index tables."""
    limits, specs = index_limits(imported.graph), []
    for x in imported.graph.inputs:
        spec = replace(_named(input_spec(x), imported.dimension_names), index_limit=limits.get(x))
        if (default := imported.defaults.get(spec.name)) is not None:
            spec = replace(spec, default=StoredArray(default.shape, default.tobytes()))
        specs.append(spec)
    return tuple(specs)


def _named(spec: TensorSpec, names: Mapping[str, str]) -> TensorSpec:
    declared = tuple(names.get(x, x) if isinstance(x, str) else x for x in spec.shape)
    return spec if declared == spec.shape else replace(spec, declared=declared)


def optimise(graph: Graph, progress: Progress = quietly) -> Graph:
    """The passes that know no target."""
    for number, run_pass in enumerate(PASSES):
        progress("Optimising the graph", number, len(PASSES))
        graph = run_pass(graph)
        verify(graph)
    return graph


def form_kernels(graph: Graph, target: Target, ranges: Ranges | None = None) -> Graph:
    backends_of(target)
    graph = fuse_and_place(graph, target, ranges)
    verify(graph)
    return graph


def compile_graph(
    optimised: Graph,
    target: Target,
    *,
    database: Database | None = None,
    progress: Progress = quietly,
    dump: Collection[str] = (),
) -> Compiled:
    fused = form_kernels(optimised, target)
    advice = Advice.from_database(database, fused, target) if database else Advice()
    placements: list[Placement] = []
    if target.libs and advice.plan is None:  # A plan has its own say on each kernel.
        partitioned, placements = partition(optimised, backends_of(target))
        fused = form_kernels(partitioned, target)
    compiled = build_package(fused, target, advice, progress, dump)
    return replace(compiled, placements=tuple(placements))


@within_memory("compile the model")
def build_package(
    fused: Graph,
    target: Target,
    advice: Advice,
    progress: Progress = quietly,
    dump: Collection[str] = (),
) -> Compiled:
    listings = any(kind != "graph" for kind in dump)
    with deep_recursion():
        selection = select(fused, target, advice.choices)
        picks = advice.picks(selection)
    kernels = _build_kernels(picks, listings, partial(progress, "Compiling kernels"))
    requests = {node: pick.request for node, pick in picks.items()}
    assembly = assemble(selection.graph, target, requests, kernels, listings)
    weights = assembly.program.weights.pack(partial(progress, "Packing weights"))

    launched = assembly.program.launched
    calls = (
        _described(call, picks[node], node not in selection.origins)
        for call, node in zip(assembly.manifest.calls, launched, strict=True)
    )
    package = Package(replace(assembly.manifest, calls=tuple(calls)), assembly.objects, weights)
    dumps = {"graph": format_graph(selection.graph)} if "graph" in dump else {}
    parts = [*(kernel.listings for kernel in kernels.values()), assembly.listings]
    for kind in (kind for kind in dump if kind != "graph"):
        dumps[kind] = "\n".join(part[kind] for part in parts if kind in part)
    return Compiled(package, dumps, selection, tuple((node, requests[node]) for node in launched))


def _build_kernels(
    picks: dict[Node, Pick], listings: bool, progress: Callable[[int, int], None]
) -> dict[KernelRequest, Kernel]:
    """A pick whose stored trace does not build is replaced by the default."""
    stored = [pick.request for pick in picks.values() if pick.request.trace is not None]
    kernels, errors = attempt_kernels(stored, listings, progress) if stored else ({}, {})
    for node, pick in picks.items():
        if pick.request in errors:
            reason = str(errors[pick.request]).splitlines()[-1]
            warnings.warn(
                f"The stored schedule for {', '.join(node.sources[:1])} does not build, so the "
                f"default is used: {reason} `validate --prune` removes such records.",
                stacklevel=2,
            )
            with deep_recursion():
                picks[node] = Pick(
                    KernelRequest(*candidates(pick.request.problem, False)[0].choice)
                )
    rest = [pick.request for pick in picks.values() if pick.request not in kernels]
    return kernels | build_kernels(rest, listings, progress)


def _described(call: KernelCall, pick: Pick, is_conversion: bool) -> KernelCall:
    choice = str(Choice(pick.request.problem, pick.request.algorithm))
    call = replace(call, is_conversion=is_conversion, choice=choice, chosen_by=pick.chosen_by)
    if pick.step is None:
        return call
    return replace(call, nanoseconds=round(pick.step.seconds * 1e9), runner_up=pick.step.runner_up)
