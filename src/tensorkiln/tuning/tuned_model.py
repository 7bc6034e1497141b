"""Holds the model that is being tuned: its graph, its inputs, and races between its builds."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkiln.assemble.kernels import KernelRequest, schedule_of
from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError
from tensorkiln.base.target import Target
from tensorkiln.base.text import quote_all
from tensorkiln.database.history import TuningHistory
from tensorkiln.database.records import Plan, trace_text
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import prepare_model
from tensorkiln.frontend.inputs import check_given
from tensorkiln.frontend.loading import Source
from tensorkiln.graph.ir import Node
from tensorkiln.ir.index import Index
from tensorkiln.pipeline import (
    Compiled,
    build_package,
    compile_graph,
    form_kernels,
)
from tensorkiln.runtime.feeds import checked_feeds, open_inputs, seeded_feeds
from tensorkiln.strategy.place import require_device_work
from tensorkiln.tuning.devices import Device
from tensorkiln.tuning.harness import has_exact_times
from tensorkiln.tuning.tasks import extract_tasks, size_probe, symbols_from_shapes, with_defined
from tensorkiln.tuning.trial import Result, Timing, Trial

Shapes = Mapping[str, Sequence[int | None]]

_TURN_SECONDS = 0.03
_LEAST_TURNS = 5
_RUNS_PER_TURN = 2


@dataclass(frozen=True)
class Standing:
    """Records how one build did in a race."""

    seconds: float
    laps: Array
    """The seconds of each call, in each turn."""

    def by_node(self, build: Compiled) -> dict[Node, float]:
        nodes = (node for node, _ in build.launches)
        return dict(zip(nodes, np.median(self.laps, axis=0).tolist(), strict=True))


class TunedModel:
    """Holds the model that is being tuned, and builds and races its variants."""

    def __init__(
        self,
        source: Source,
        target: Target,
        device: Device,
        input_shapes: Shapes | None = None,
        sample_shapes: Shapes | None = None,
        inputs: Mapping[str, Any] | None = None,
        options: CompileOptions = NO_OPTIONS,
    ) -> None:
        prepared = prepare_model(source, target, input_shapes, None, options)
        self.target = target = prepared.target
        self._device, specs = device, prepared.inputs
        samples = check_given(sample_shapes or {}, dict.fromkeys(spec.name for spec in specs))
        if inputs is None and (unsized := open_inputs(specs, samples)):
            raise InputError(
                f"The shape of {quote_all(spec.name for spec in unsized)} is open. To tune the "
                "build that serves every size, give the sizes to tune at with --sample-shapes or "
                "--inputs. To tune a build for one size, give --input-shapes."
            )
        if inputs is None:
            self.feeds = seeded_feeds(specs, samples)
        else:
            self.feeds = checked_feeds(
                specs, {k: np.asarray(x) for k, x in inputs.items()}, samples
            )

        self._optimised, self._ranges = prepared.graph, prepared.ranges
        self.fused = form_kernels(self._optimised, target, self._ranges)
        require_device_work(self.fused, target, self._ranges)
        start = time.monotonic()
        self.native = build_package(self.fused, target, TuningHistory())
        """With default schedules and no library."""
        self.build_seconds, self._run_seconds = time.monotonic() - start, 0.0
        self.untuned = self.build_default() if target.libs else self.native

        symbols: dict[Index, int] = symbols_from_shapes(self.fused, self.feeds)
        if probe := size_probe(self._optimised):
            package = build_package(
                form_kernels(probe[0], target, self._ranges), target, TuningHistory()
            ).package
            trial = Trial((package,), self.feeds, target.cores, None, keep_outputs=True)
            symbols |= zip(probe[1], device.results(trial)[0].outputs[0].tolist(), strict=True)
        self.symbols = with_defined(self.fused, symbols)
        # A copy that buffers have made needless, in whole or in part, is no kernel to tune.
        selection = self.native.selection
        running = {
            node: selection.choices[node]
            for node, request in self.native.launches
            if request.problem.computes_like(selection.choices[node].problem)
        }
        self.tasks = extract_tasks(replace(selection, choices=running), self.symbols)

    @property
    def model_bytes(self) -> int:
        """Returns the bytes that one run touches. Of a table, only the gathered rows count."""
        package = self.native.package
        traffic = [call.traffic_bytes for call in package.manifest.calls]
        held = package.weights.nbytes + package.manifest.arena_bytes
        return held if None in traffic else min(held, sum(filter(None, traffic)))

    def build_default(self, database: Database | None = None) -> Compiled:
        """Builds what `compile` gives where there is no plan."""
        if database:
            database = copy.copy(database)
            database.plans = []
        return compile_graph(self._optimised, self.target, self._ranges, database=database)

    def build_native(self, database: Database) -> Compiled:
        return build_package(self.fused, self.target, TuningHistory(database))

    def build_plan(self, plan: Plan, database: Database) -> Compiled:
        history = TuningHistory.following(plan, database, self.fused, self.target)
        return build_package(self.fused, self.target, history)

    def race_seconds(self, builds: int) -> float:
        """Returns the least time that a race of so many builds takes."""
        racing = (
            2 * self._run_seconds
            if has_exact_times(self.target)
            else _LEAST_TURNS * self._turn_seconds
        )
        return builds * (racing + self.model_bytes / 2e8)

    @property
    def _turn_seconds(self) -> float:
        return self._run_seconds + max(_RUNS_PER_TURN * self._run_seconds, _TURN_SECONDS) + 0.005

    def race(self, builds: Sequence[Compiled], seconds: float = 0) -> list[Standing]:
        """Runs the builds in turns, for about that long. Equal builds get one standing."""
        keys = [tuple(map(_spelled_out, _kernels_of(build))) for build in builds]
        distinct = dict(zip(keys, builds, strict=True))
        spare = max(seconds - self.race_seconds(len(distinct)), 0) / len(distinct)
        timing = Timing(
            _LEAST_TURNS + int(spare / self._turn_seconds), 1, _RUNS_PER_TURN, _TURN_SECONDS
        )
        timing = Timing() if has_exact_times(self.target) else timing
        packages = tuple(build.package for build in distinct.values())
        results = self._device.results(Trial(packages, self.feeds, self.target.cores, None, timing))
        times = np.array([[np.median(turn) for turn in result.turns] for result in results])
        self._run_seconds = float(np.median(times, axis=1).max())
        # What counts is the simulated time, and not the simulator's.
        if has_exact_times(self.target):
            times = np.array([_laps(result).sum(axis=1) for result in results])
        # Comparing within each turn leaves out whatever slowed the whole machine down.
        pace = times.mean(axis=0)
        latencies = np.median(times / pace, axis=1) * np.median(pace)
        standings = dict(
            zip(distinct, map(Standing, latencies.tolist(), map(_laps, results)), strict=True)
        )
        return [standings[key] for key in keys]


def _kernels_of(build: Compiled) -> Iterator[KernelRequest]:
    for _, request in build.launches:
        yield request
        yield from (version.request for version in build.versions.get(request, ()))


@lru_cache(maxsize=4096)
def _spelled_out(request: KernelRequest) -> KernelRequest:
    """Gives a request its trace, as a record that holds the default schedule is the same kernel."""
    if request.trace is not None or request.is_library:
        return request
    return replace(request, trace=trace_text(schedule_of(request).trace), decisions=())


def _laps(result: Result) -> Array:
    ends = np.cumsum([len(turn) for turn in result.turns])[:-1]
    return np.array([np.median(turn, axis=0) for turn in np.split(result.laps, ends)])
