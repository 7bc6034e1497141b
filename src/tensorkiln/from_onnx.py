"""Reads an ONNX model for the pipeline, and gives the package the model's interface."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkiln.assemble.kernels import toolchain_of
from tensorkiln.assemble.package import input_spec
from tensorkiln.assemble.workers import expect_kernels
from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.errors import within_memory
from tensorkiln.base.garbage import rare_collections
from tensorkiln.base.input_facts import InputFacts
from tensorkiln.base.notices import warn
from tensorkiln.base.target import Target
from tensorkiln.database.store import Database
from tensorkiln.frontend import read_model
from tensorkiln.frontend.importer import Imported
from tensorkiln.frontend.interface import metadata_of
from tensorkiln.frontend.loading import LoadedModel, Source, load_model
from tensorkiln.frontend.state_pairs import StateOption, state_pairs
from tensorkiln.frontend.state_shapes import describe_state, sizes_fixed_by_the_model
from tensorkiln.graph.ir import Graph
from tensorkiln.named_nodes import resolve
from tensorkiln.offload.registry import backends_of
from tensorkiln.passes.grow_state import GrownGraph, grow_state
from tensorkiln.passes.index_limits import index_limits
from tensorkiln.passes.last_logits import last_logits
from tensorkiln.pipeline import Compiled, Progress, compile_graph, no_progress, prepare_graph
from tensorkiln.quantise.calibration import calibration_feeds
from tensorkiln.runtime.feeds import open_inputs
from tensorkiln.runtime.manifest import (
    QuantisedLayer,
    ResultSpec,
    StateSpec,
    StoredArray,
    TensorSpec,
)
from tensorkiln.runtime.results import output_specs
from tensorkiln.runtime.signature import InputShapes
from tensorkiln.strategy.place import DeviceRanges
from tensorkiln.targets.kind import kind_of

_NODES_FOR_WORKERS = 32
"""A model with fewer may have too few kernels to be worth starting workers in advance."""


@dataclass(frozen=True)
class PreparedModel:
    """Holds a model's graph, ready for placement, and the interface that its package will have."""

    graph: Graph
    """It is optimised, and quantised if there was calibration data."""
    target: Target
    """The one that was asked for, with the precision that the model's own types imply."""
    ranges: DeviceRanges
    inputs: tuple[TensorSpec, ...]
    results: tuple[ResultSpec, ...]
    dimension_names: Mapping[str, str]
    quantised: tuple[QuantisedLayer, ...]


@rare_collections()
def compile_model(
    source: Source | LoadedModel,
    target: Target,
    input_shapes: InputShapes | None = None,
    *,
    known: InputFacts | None = None,
    options: CompileOptions = NO_OPTIONS,
    database: Database | None = None,
    progress: Progress = no_progress,
    dump: Collection[str] = (),
    state: StateOption = None,
    last_logits_of: str | None = None,
) -> Compiled:
    """Compiles an ONNX model to a package.

    `dump` names the listings to keep: `graph`, `loops`, `source`, `ll` and `asm`.
    `last_logits_of` names an output of which only the last row is wanted, in float32.
    """
    toolchain_of(target)  # A tool or a library that is missing is reported before any work is done.
    backends_of(target)
    loaded = load_model(source)
    if len(loaded.proto.graph.node) >= _NODES_FOR_WORKERS:
        expect_kernels(target)
    pairs = state_pairs(loaded.proto.graph, state)
    model = prepare_model(
        loaded, target, input_shapes, known, options, progress, pairs, last_logits_of
    )
    grown = grow_state(model.graph, pairs, target.has_device)
    compiled = compile_graph(
        grown.graph, model.target, model.ranges, database=database, progress=progress, dump=dump
    )
    manifest = replace(
        compiled.package.manifest,
        inputs=model.inputs,
        outputs=tuple(_named(x, model.dimension_names) for x in compiled.package.manifest.outputs),
        results=model.results,
        metadata=metadata_of(loaded.proto),
        quantised=model.quantised,
    )
    inputs, outputs = (
        [x.as_declared() for x in xs] for xs in (model.inputs, output_specs(manifest))
    )
    specs = describe_state(pairs, inputs, outputs, model.graph)
    manifest = replace(manifest, state=tuple(_with_growth(spec, grown, inputs) for spec in specs))
    problems = (request.problem for _, request in compiled.launches)
    is_untuned = all(call.chosen_by == "estimate" for call in manifest.calls)
    if (
        database
        and is_untuned
        and not any(database.records_of(x.workload, x.target) for x in problems)
    ):
        warn(
            f"No kernel has a record in {database.folder}. Records serve the target, and the "
            "input shapes, that they were tuned for."
        )
    return replace(compiled, package=replace(compiled.package, manifest=manifest))


@within_memory("read the model")
def prepare_model(
    source: Source | LoadedModel,
    target: Target,
    input_shapes: InputShapes | None = None,
    known: InputFacts | None = None,
    options: CompileOptions = NO_OPTIONS,
    progress: Progress = no_progress,
    state: Mapping[str, str] | None = None,
    last_logits_of: str | None = None,
) -> PreparedModel:
    """Runs the stages before placement. The graph as it was read is freed when this returns."""
    progress("Reading the model", 0, 1)
    loaded = load_model(source)
    imported = _read_with_state(loaded, input_shapes, known, state or {})
    ranges, stays_float = resolve(options, loaded, target)
    feeds = []
    if options.calibration is not None:
        feeds = calibration_feeds(options.calibration, input_specs(imported))
        if kind_of(target).needs_fixed_shapes and open_inputs(input_specs(imported), {}):
            shapes = {name: array.shape for name, array in feeds[0].items()}
            imported = read_model(loaded, shapes, known)
            feeds = calibration_feeds(feeds, input_specs(imported))
    if last_logits_of is not None:
        imported = replace(imported, graph=last_logits(imported.graph, last_logits_of))
    target = target.for_half_model() if imported.is_half else target
    graph, quantised = prepare_graph(imported.graph, target, feeds, stays_float, progress)
    if imported.is_half and not target.insists_on_full:
        graph = kind_of(target).for_half_model(graph, target, imported.wide_sources)
    return PreparedModel(
        graph,
        target,
        ranges,
        input_specs(imported),
        imported.results,
        imported.dimension_names,
        quantised,
    )


def _read_with_state(
    loaded: LoadedModel,
    shapes: InputShapes | None,
    known: InputFacts | None,
    state: Mapping[str, str],
) -> Imported:
    """Reads a model, and again if it turns out to fix sizes of its state that it declares open."""
    imported = read_model(loaded, shapes, known)
    if not (fixed := sizes_fixed_by_the_model(imported.graph, state)):
        return imported
    return read_model(loaded, {**(shapes or {}), **fixed}, known)


def input_specs(imported: Imported) -> tuple[TensorSpec, ...]:
    """Describes the inputs, with their defaults and the limits of those that index tables."""
    limits, specs = index_limits(imported.graph), []
    for x in imported.graph.inputs:
        spec = replace(_named(input_spec(x), imported.dimension_names), index_limit=limits.get(x))
        if (default := imported.defaults.get(spec.name)) is not None:
            spec = replace(spec, default=StoredArray(default.shape, default.tobytes()))
        specs.append(spec)
    return tuple(specs)


def _with_growth(spec: StateSpec, grown: GrownGraph, inputs: Sequence[TensorSpec]) -> StateSpec:
    if layout := grown.layouts.get(spec.input):
        return replace(spec, layout=str(layout))
    sizes = zip(next(x.shape for x in inputs if x.name == spec.input), spec.start, strict=True)
    has_length = any(isinstance(size, str) and isinstance(start, int) for size, start in sizes)
    return replace(spec, copied_because=grown.refusals[spec.input]) if has_length else spec


def _named(spec: TensorSpec, names: Mapping[str, str]) -> TensorSpec:
    declared = tuple(names.get(x, x) if isinstance(x, str) else x for x in spec.shape)
    return spec if declared == spec.shape else replace(spec, declared=declared)
