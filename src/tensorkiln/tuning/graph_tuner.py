"""Measures what each layer and conversion could cost, and plans the fastest whole graph."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.versions import version_at
from tensorkiln.base.target import Target
from tensorkiln.database.history import best_record
from tensorkiln.database.records import (
    FORMAT_VERSION,
    MeasuredMachine,
    Plan,
    PlanStep,
    Record,
    Scheduled,
    kernel_key,
)
from tensorkiln.database.structure import structural_keys
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Layout
from tensorkiln.strategy.select import Choice, Selection, conversion, is_alias
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning import layout_problem
from tensorkiln.tuning.harness import BuiltKernel
from tensorkiln.tuning.layout_options import choices_for, default_choices, find_images
from tensorkiln.tuning.layout_problem import Conversion, Option
from tensorkiln.tuning.measurer import Candidate, Measurer, TimingGroup, failure_of
from tensorkiln.tuning.tasks import Profile, values_of

SOLVING_SECONDS = 3.0
_HANDICAP = 1.015
"""Against all but the incumbent, so that noise alone does not change a layer."""
_BATCH = 24
_MOST_RETIMINGS = 5

Choices: TypeAlias = Mapping[Node, Candidate]


@dataclass(eq=False)
class _Group:
    """Holds the layers that have one default kernel, and so share their measurements."""

    yardstick: Candidate
    candidates: list[Candidate]
    """The first is the incumbent: the best record in the default layouts, or else the yardstick."""
    seconds: dict[Node, float] = field(default_factory=dict)
    """What the yardstick takes in the model, at each of the layers."""
    confirmed: set[Candidate] = field(default_factory=set)


class GraphTuner:
    """Chooses every layer's layouts and algorithm together, from measurements."""

    def __init__(
        self,
        measurer: Measurer,
        fused: Graph,
        target: Target,
        selection: Selection,
        symbols: Mapping[Index, int],
        profile: Profile,
    ) -> None:
        """Groups the layers and lists their candidates.

        `selection` and `profile` are the default build's.
        """
        self._measurer, self._fused, self._target, self._symbols = measurer, fused, target, symbols
        self._conversions: dict[tuple[object, Layout], Candidate | None] = {}
        self._observed: dict[tuple[Node, Candidate], float] = {}
        """What a layer took inside the model, which outranks what its record says."""
        self._conversion_scale = 1.0
        self.is_optimal, self.solving_seconds = True, 0.0
        defaults = default_choices(fused, selection, target)
        images, results, uses = find_images(defaults), set(fused.outputs), fused.use_counts()

        groups: dict[object, _Group] = {}
        self._groups: dict[Node, _Group] = {}
        for node, default in defaults.items():
            sizes = values_of(Workload.of(node)[1], symbols)
            is_fixed = sizes is None or is_alias(node, default.problem.input_layouts, results, uses)
            key = default, sizes, is_fixed, tuple(x in images for x in node.inputs + node.outputs)
            if key not in groups:
                yardstick = _with_defaults(default, sizes or ())
                groups[key] = _Group(
                    yardstick, [yardstick] if is_fixed else self._offer(node, yardstick, images)
                )
            groups[key].seconds[node], self._groups[node] = profile.layers.get(node, 0), groups[key]
        self._by_weight = sorted(groups.values(), key=lambda group: -sum(group.seconds.values()))

        self._profiled = profile.conversions
        # Kernels in branches and loops stay as they are.
        self._fixed_seconds = sum(x for node, x in profile.layers.items() if node not in defaults)

    def _offer(self, node: Node, yardstick: Candidate, images: set[Value]) -> list[Candidate]:
        """Lists a layer's candidates, with the incumbent first.

        A layout without a record of its own borrows the incumbent's decisions.
        """
        incumbent = self._best(yardstick)
        if version_at(KernelRequest(incumbent.problem, incumbent.algorithm), incumbent.sizes):
            return [incumbent]  # A change would hold for the larger sizes too, which are not timed.
        offered = [incumbent]
        for choice in choices_for(node, yardstick.problem, incumbent.algorithm, images):
            if choice.algorithm != incumbent.algorithm:
                offered.append(_with_defaults(choice, yardstick.sizes))
            elif choice.problem != yardstick.problem:
                borrowed = Candidate(*choice, yardstick.sizes, incumbent.decisions)
                offered.append(self._best(borrowed))
        return list(dict.fromkeys(offered))

    def _best(self, fallback: Candidate) -> Candidate:
        won = best_record(self._measurer.database, fallback.problem)
        return Candidate.stored(*won, fallback.sizes) if won else fallback

    def _record(self, candidate: Candidate, yardstick: Candidate) -> Record | None:
        """Returns a candidate's latest record, if possible one timed against this yardstick."""
        problem, key = candidate.problem, yardstick.key
        wanted = (
            kernel_key(problem),
            candidate.algorithm,
            dict(candidate.decisions),
            candidate.sizes,
        )
        records = self._measurer.database.records_of(problem.workload, problem.target)
        found = [r for r in records if (r.kernel_key, r.algorithm, r.decisions, r.sizes) == wanted]
        return max(found, key=lambda r: (r.yardstick in (key, None), r.timestamp), default=None)

    def _cost(self, node: Node, candidate: Candidate) -> float:
        group = self._groups[node]
        if (node, candidate) in self._observed:
            return self._observed[node, candidate]
        if candidate == group.yardstick:
            return group.seconds[node]
        record = self._record(candidate, group.yardstick)
        # A copy that the default build does without took no time, which is no scale for others.
        if record and record.yardstick == group.yardstick.key and group.seconds[node]:
            return group.seconds[node] * record.ratio
        if candidate == group.candidates[0]:  # It won at other sizes.
            return group.seconds[node]
        return record.seconds if record else float("inf")

    def _conversion(self, value: Value, source: Layout, layout: Layout) -> Candidate | None:
        if (key := (value.type.with_layout(source), layout)) not in self._conversions:
            node, choice = conversion(*key, self._target)
            sizes = values_of(Workload.of(node)[1], self._symbols)
            self._conversions[key] = None if sizes is None else _with_defaults(choice, sizes)
        return self._conversions[key]

    def _conversion_cost(self, value: Value, source: Layout, layout: Layout) -> float:
        if (copy := self._conversion(value, source, layout)) is None:
            return 0  # Its neighbours' sizes are unknown too, so they have no other options.
        record = self._record(copy, copy)
        alone = record.seconds * self._conversion_scale if record else float("inf")
        return self._profiled.get(copy.problem, alone)

    @property
    def candidate_count(self) -> int:
        return sum(len(group.candidates) - 1 for group in self._by_weight)

    def unmeasured(self) -> list[tuple[Candidate, Candidate]]:
        """Lists each candidate that has no record, after its yardstick.

        First come those that pay without their neighbours.
        """
        pairs = [(g.yardstick, each) for g in self._by_weight for each in g.candidates[1:]]
        pairs = [
            (yardstick, each) for yardstick, each in pairs if not self._record(each, yardstick)
        ]
        return sorted(pairs, key=lambda pair: pair[0].problem != pair[1].problem)

    def measure(self, deadline: float, progress: Callable[[str, int, int], None]) -> None:
        """Times the candidates and conversions that have no record, until the deadline.

        Candidates that there is no time for are left out of the plan.
        """
        now = time.monotonic()
        self._screen("layers", self.unmeasured(), now + 0.8 * (deadline - now), progress)
        problems = {n: [x.problem for x in own] for n, own in self._options(None).items()}
        copies = (self._conversion(*x) for x in layout_problem.conversions(self._fused, problems))
        missing = [x for x in dict.fromkeys(copies) if x and not self._record(x, x)]
        self._screen("conversions", [(copy, copy) for copy in missing], deadline, progress)

    def _screen(
        self,
        what: str,
        pairs: Sequence[tuple[Candidate, Candidate]],
        deadline: float,
        progress: Callable[[str, int, int], None],
    ) -> None:
        size = _BATCH * len(self._measurer.device.hardware)
        for start in range(0, len(pairs), size):
            if time.monotonic() >= deadline:
                break
            progress(f"Measuring {what}", start, len(pairs))
            self._measurer.trials += len(
                self._measurer.screen(self._timing_groups(pairs[start : start + size]))
            )

    def _timing_groups(self, pairs: Sequence[tuple[Candidate, Candidate]]) -> list[TimingGroup]:
        flat = [each for pair in pairs for each in pair]
        built = dict(zip(flat, self._measurer.build(flat), strict=True))
        timing_groups: dict[BuiltKernel, list[BuiltKernel]] = {}
        for yardstick, candidate in pairs:
            if (first := built[yardstick]) and (second := built[candidate]):
                timing_groups.setdefault(first, []).append(second)
        return [TimingGroup(*timing_group) for timing_group in timing_groups.items()]

    def _options(
        self, only: Callable[[Node, Candidate], bool] | None
    ) -> dict[Node, list[Candidate]]:
        return {
            node: [
                each
                for number, each in enumerate(group.candidates)
                if not number
                or (self._cost(node, each) < float("inf") and (not only or only(node, each)))
            ]
            for node, group in self._groups.items()
        }

    def _solve(self, offered: Mapping[Node, Sequence[Candidate]]) -> Choices:
        options = {
            node: [
                Option(each.problem, self._cost(node, each) * (_HANDICAP if number else 1))
                for number, each in enumerate(own)
            ]
            for node, own in offered.items()
        }
        start = time.monotonic()
        found = layout_problem.choose(self._fused, options, self._conversion_cost, SOLVING_SECONDS)
        self.is_optimal = found.is_optimal
        self.solving_seconds = max(self.solving_seconds, time.monotonic() - start)
        return {node: offered[node][number] for node, number in found.options.items()}

    def best(self, deadline: float) -> Choices:
        """Returns the choices that make the fastest graph, once each change is timed again.

        The fastest of many noisy timings is partly lucky.
        """
        for turn in range(_MOST_RETIMINGS):
            choices = self._solve(self._options(None))
            doubts = dict.fromkeys((self._groups[node], each) for node, each in choices.items())
            doubtful = [(g, x) for g, x in doubts if x != g.candidates[0] and x not in g.confirmed]
            if not doubtful:
                return choices
            if turn and time.monotonic() >= deadline:
                break
            self._confirm(doubtful)
        return self._solve(self._options(lambda node, each: each in self._groups[node].confirmed))

    def _confirm(self, doubtful: Sequence[tuple[_Group, Candidate]]) -> None:
        records = self._measurer.contest(
            self._timing_groups([(g.yardstick, each) for g, each in doubtful])
        )
        for built_kernel, record in records.items():
            if record.run_secs and (fault := self._measurer.check(built_kernel)):
                records[built_kernel] = failure_of(built_kernel, fault)
        self._measurer.save(records)
        for group, each in doubtful:
            group.confirmed.add(each)

    def incumbents(self) -> Choices:
        """Returns the choices of a build with the records and no plan."""
        return {node: group.candidates[0] for node, group in self._groups.items()}

    def revised(self, choices: Choices, before: Profile, after: Profile) -> Choices:
        """Takes back the changes that did not pay in a race of `incumbents` against `choices`.

        A trial cannot know which core's cache the real neighbours leave a tensor in. So a change is
        also charged with whatever it adds to the unchanged layer that runs after it.
        """
        incumbents = self.incumbents()
        expected = sum(self._cost(*each) for each in incumbents.items())
        drift = sum(before.layers.get(node, 0) for node in incumbents) / (expected or 1)
        for group in self._by_weight:
            group.seconds = {node: seconds * drift for node, seconds in group.seconds.items()}
        self._fixed_seconds *= drift
        for node, incumbent in incumbents.items():
            self._observed[node, choices[node]] = after.layers.get(node, 0)
            self._observed[node, incumbent] = before.layers.get(node, 0)
        changed = {node for node in incumbents if choices[node] != incumbents[node]}
        for node, following in itertools.pairwise(after.layers):
            if node in changed and following not in changed:
                delay = after.layers[following] - before.layers.get(following, 0)
                self._observed[node, choices[node]] += max(delay, 0)
        copies = [each for each in self._conversions_of(choices) if self._conversion(*each)]
        if expected := sum(self._conversion_cost(*each) for each in copies):
            self._conversion_scale *= max(after.conversion_seconds / expected, 1)
        self._profiled = {**after.conversions, **before.conversions}
        return self._solve(self._options(lambda node, each: each == choices[node]))

    def fastest_alone(self) -> Choices:
        """Chooses each layer's fastest kernel, whatever its neighbours need."""
        return {
            node: min(own, key=lambda each: self._cost(node, each))
            for node, own in self._options(None).items()
        }

    def untuned(self) -> Choices:
        return {node: group.yardstick for node, group in self._groups.items()}

    def predicted_seconds(self, choices: Choices) -> float:
        layers = (self._cost(*each) for each in choices.items())
        copies = (self._conversion_cost(*each) for each in self._conversions_of(choices))
        return self._fixed_seconds + sum(filter(math.isfinite, (*layers, *copies)))

    def plan(self, choices: Choices) -> tuple[Plan, list[Workload]]:
        """Returns a plan, whose `run_secs` are yet to be measured, and the workloads it names."""
        kernels: dict[tuple[KernelRequest, tuple[int, ...]], int] = {}

        def step(candidate: Candidate, seconds: float, runner_up: str | None = None) -> PlanStep:
            position = kernels.setdefault((self._request(candidate), candidate.sizes), len(kernels))
            return PlanStep(position, seconds if seconds < float("inf") else 0, runner_up)

        graph, keys = structural_keys(self._fused)
        layers = [step(x, self._cost(n, x), self._runner_up(n, x)) for n, x in choices.items()]
        copies = [
            step(self._best(copy), self._conversion_cost(*each))
            for each in self._conversions_of(choices)
            if (copy := self._conversion(*each))
        ]
        plan = Plan(
            version=FORMAT_VERSION,
            target=self._target.to_json(),
            machine=MeasuredMachine.of(self._target),
            timestamp=time.time(),
            graph=graph,
            kernels=[Scheduled.of(*kernel) for kernel in kernels],
            steps={keys[node]: layer for node, layer in zip(choices, layers, strict=True)},
            conversions=copies,
            is_optimal=self.is_optimal,
            predicted_secs=self.predicted_seconds(choices),
            run_secs=[],
        )
        return plan, [request.problem.workload for request, _ in kernels]

    def _conversions_of(self, choices: Choices) -> Iterable[Conversion]:
        return layout_problem.conversions(self._fused, {n: [x.problem] for n, x in choices.items()})

    def _request(self, candidate: Candidate) -> KernelRequest:
        choice = Choice(candidate.problem, candidate.algorithm)
        if candidate.decisions == _with_defaults(choice, ()).decisions:
            return KernelRequest(*choice)
        if candidate.trace is not None:
            return KernelRequest(*choice, candidate.trace)
        (built_kernel,) = self._measurer.build([candidate])
        return built_kernel.request if built_kernel else KernelRequest(*choice)

    def _runner_up(self, node: Node, chosen: Candidate) -> str | None:
        costs = {x: self._cost(node, x) for x in self._groups[node].candidates if x != chosen}
        second = min(costs, key=costs.__getitem__, default=None)
        if second is None or costs[second] == float("inf"):
            return None
        return f"{Choice(second.problem, second.algorithm)}, {costs[second] * 1e3:.3f} ms"


def _with_defaults(choice: Choice, sizes: tuple[int, ...]) -> Candidate:
    algorithm = algorithms_of(choice.problem.target).get(choice.algorithm)
    return Candidate.of(
        *choice, sizes, algorithm.default_decisions(choice.problem) if algorithm else {}
    )
