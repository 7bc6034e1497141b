"""Takes a graph to a package. The stages are in this file in the order in which they run.

read -> optimise -> quantise -> place -> fuse -> select -> assign buffers -> schedule -> emit
-> package

A front end such as `from_onnx.py` reads the graph, and calls `prepare_graph` and `compile_graph`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln.assemble.buffers.assign import assign_buffers
from tensorkiln.assemble.kernels import KernelRequest, build_kernels
from tensorkiln.assemble.package import assemble
from tensorkiln.assemble.tables import share_tables
from tensorkiln.assemble.versions import Versions
from tensorkiln.base.errors import InternalError, within_memory
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.base.target import Target
from tensorkiln.database.building import build_chosen
from tensorkiln.database.history import ChosenKernel, TuningHistory, has_plan_for
from tensorkiln.database.store import Database
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.verifier import verify
from tensorkiln.passes.channel_orders import channel_orders
from tensorkiln.passes.decode_constants import decode_constants
from tensorkiln.passes.early_pooling import early_pooling
from tensorkiln.passes.early_slices import early_slices
from tensorkiln.passes.fold_scales import fold_scales
from tensorkiln.passes.fuse import fuse
from tensorkiln.passes.hoist import hoist
from tensorkiln.passes.integer_layers import integer_layers
from tensorkiln.passes.late_upsampling import late_upsampling
from tensorkiln.passes.late_views import late_views
from tensorkiln.passes.merge_layers import merge_layers
from tensorkiln.passes.recognise import recognise
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.subnormal_weights import zero_subnormal_weights
from tensorkiln.quantise.calibration import Feeds
from tensorkiln.quantise.rewriting import quantise
from tensorkiln.runtime.manifest import (
    KernelCall,
    Package,
    QuantisedLayer,
)
from tensorkiln.runtime.model import Model
from tensorkiln.strategy.place import (
    NO_RANGES,
    DeviceRanges,
    fusion_patterns,
    place,
    require_device_work,
)
from tensorkiln.strategy.placement_report import Placement, placements_in
from tensorkiln.strategy.select import Choice, Selection, select
from tensorkiln.targets.kind import kind_of

Progress = Callable[[str, int, int], None]
"""Is told a stage, and how many of how many of its parts are done."""

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    channel_orders,
    simplify,
    recognise,
    integer_layers,
    early_slices,
    early_pooling,
    fold_scales,  # After simplify, which clears the way between a layer and its scale.
    late_upsampling,  # After fold_scales, which needs a layer in one piece.
    merge_layers,
    late_views,
    hoist,
)


def no_progress(stage: str, done: int, total: int) -> None:
    """Serves as the `Progress` that shows nothing."""


@dataclass(frozen=True)
class Compiled:
    """Holds a package, with the selection, kernels and listings that it came from."""

    package: Package
    target: Target
    dumps: dict[str, str]
    selection: Selection
    launches: tuple[tuple[Node, KernelRequest], ...]
    """The node and the kernel behind each of the manifest's `calls`."""
    versions: Versions

    @property
    def placements(self) -> tuple[Placement, ...]:
        return placements_in(self.selection, self.target)


def prepare_graph(
    graph: Graph,
    target: Target,
    feeds: Sequence[Feeds] = (),
    stays_float: Callable[[Node], bool] | None = None,
    progress: Progress = no_progress,
) -> tuple[Graph, tuple[QuantisedLayer, ...]]:
    """Runs the stages before placement. It quantises the graph if there are feeds to calibrate."""
    graph = optimise(graph, progress)
    # Calibration and a CPU's libraries need float32 weights. A device's libraries take 16 bits too.
    if feeds or (target.libs and not target.has_device):
        graph = _verified(decode_constants(graph), "decode_constants")
    layers: tuple[QuantisedLayer, ...] = ()
    if feeds:
        progress("Calibrating", 0, 1)
        # Calibration runs on this machine, so that every target gets the same graph.
        graph, layers = quantise(
            graph, feeds, stays_float, lambda x: Model(compile_graph(x, Target()).package).run
        )
        graph = _verified(graph, "quantise")
    if not target.insists_on_full:
        graph = _verified(zero_subnormal_weights(graph), "zero_subnormal_weights")
    if (lowered := kind_of(target).lower_precision(graph, target)) is not graph:
        graph = _verified(lowered, "lower_precision")
    return graph, layers


def optimise(graph: Graph, progress: Progress = no_progress) -> Graph:
    """Runs the passes that know no target."""
    for number, run_pass in enumerate(PASSES):
        progress("Optimising the graph", number, len(PASSES))
        if (changed := run_pass(graph)) is not graph:
            graph = _verified(changed, run_pass.__name__)
    return graph


def _verified(graph: Graph, stage: str) -> Graph:
    try:
        verify(graph)
    except InternalError as error:
        raise InternalError(f"after `{stage}`, {error}") from error
    return graph


def compile_graph(
    optimised: Graph,
    target: Target,
    ranges: DeviceRanges = NO_RANGES,
    *,
    database: Database | None = None,
    progress: Progress = no_progress,
    dump: Collection[str] = (),
) -> Compiled:
    """Runs the stages from placement on."""
    database = database or Database()
    # A plan is for the kernels that form without libraries, and gives some of those to them.
    may_follow_plan = has_plan_for(database, target)
    fused = form_kernels(optimised, target, ranges, () if may_follow_plan else target.libs)
    history = TuningHistory.from_database(database, fused, target)
    if may_follow_plan and target.libs and history.plan is None:
        # Only those kernels could show that no plan fits, as they are what its key hashes.
        fused = form_kernels(optimised, target, ranges, target.libs)
    require_device_work(fused, target, ranges)
    return build_package(fused, target, history, progress, dump)


def form_kernels(
    graph: Graph, target: Target, ranges: DeviceRanges = NO_RANGES, libraries: Sequence[str] = ()
) -> Graph:
    """Places each node, and then fuses those that share a place."""
    placed = _verified(place(graph, target, ranges, libraries), "place")
    return _verified(fuse(placed, fusion_patterns(target)), "fuse")


@within_memory("compile the model")
def build_package(
    fused: Graph,
    target: Target,
    history: TuningHistory,
    progress: Progress = no_progress,
    dump: Collection[str] = (),
) -> Compiled:
    """Runs the stages from selection on."""
    listings = any(kind != "graph" for kind in dump)
    with deep_recursion():
        selection = select(fused, target, history.choices)
        _verified(selection.graph, "select")
        chosen = history.choose(selection)
        buffers = assign_buffers(selection.graph, {n: x.request for n, x in chosen.items()}, target)
    chosen = {node: chosen[node].adapted(request) for node, request in buffers.requests.items()}
    built = build_chosen(chosen, history, listings, partial(progress, "Compiling kernels"))
    kernels, versions = dict(built.kernels), built.versions
    requests = {node: wanted.request for node, wanted in built.chosen.items()}
    sharing, tables = share_tables(requests, kernels)
    kernels |= build_kernels(list(sharing.values()), listings, partial(progress, "Sharing tables"))
    requests |= sharing
    buffers, packed = replace(buffers, requests=requests), partial(progress, "Packing weights")
    assembly = assemble(selection.graph, target, buffers, kernels, versions, listings, packed)

    launched = assembly.program.launched
    calls = (
        _described(call, built.chosen[node], node not in selection.origins, versions)
        for call, node in zip(assembly.manifest.calls, launched, strict=True)
    )
    manifest = replace(
        assembly.manifest,
        calls=tuple(calls),
        table_bytes=sum(table.nbytes for table in tables),
        table_spans=assembly.program.weights.spans_of(tables),
    )
    package = Package(manifest, assembly.objects, assembly.weights)
    dumps = {"graph": format_graph(selection.graph)} if "graph" in dump else {}
    parts = [*(kernel.listings for kernel in kernels.values()), assembly.listings]
    for kind in (kind for kind in dump if kind != "graph"):
        dumps[kind] = "\n".join(part[kind] for part in parts if kind in part)
    launches = tuple((node, requests[node]) for node in launched)
    return Compiled(package, target, dumps, selection, launches, versions)


def _described(
    call: KernelCall, wanted: ChosenKernel, is_conversion: bool, versions: Versions
) -> KernelCall:
    choice, chosen_by = Choice(wanted.request.problem, wanted.request.algorithm), wanted.chosen_by
    if chosen_by == "estimate" and any(x.request.trace for x in versions[wanted.request]):
        chosen_by = "record"
    call = replace(call, is_conversion=is_conversion, choice=str(choice), chosen_by=chosen_by)
    if wanted.step is None:
        return call
    return replace(
        call, nanoseconds=round(wanted.step.seconds * 1e9), runner_up=wanted.step.runner_up
    )
