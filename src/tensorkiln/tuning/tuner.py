"""Runs the stages of tuning a model in order, and shares the time out among them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.database.store import Database
from tensorkiln.pipeline import Compiled
from tensorkiln.tuning.devices import Device
from tensorkiln.tuning.graph_tuner import Choices, GraphTuner
from tensorkiln.tuning.kernel_tuner import ROUND_TRIALS, KernelTuner
from tensorkiln.tuning.measurer import Measurer
from tensorkiln.tuning.search import SEARCHES, Search
from tensorkiln.tuning.tasks import Profile
from tensorkiln.tuning.tuned_model import TunedModel

DEFAULT_SECONDS = 300
_GRAPH_SHARE = 0.35
"""The most of the time budget that the graph tuner takes from the kernel tuner."""
_TRIAL_SECONDS = 0.2
"""A guess, until some trials have been timed."""
_RACE_SHARE = 0.02
_MOST_PLAN_RACES = 3
_PLOT_SECONDS = 0.5

Report: TypeAlias = dict[str, Any]
Observer: TypeAlias = Callable[[str, list[Report]], None]
"""Is told what is going on, and how each task stands."""


@dataclass(frozen=True)
class Settings:
    time_budget: float | None = None
    trials: int | None = None
    graph_only: bool = False
    search: str = "guided"
    seed: int = 0

    def __post_init__(self) -> None:
        budget, trials = self.time_budget, self.trials
        if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
            raise TensorkilnError(
                f"The time budget is a number of seconds above 0, not {budget!r}."
            )
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise TensorkilnError(
                f"The number of trials is a whole number above 0, not {trials!r}."
            )
        if trials is not None and self.graph_only:
            raise TensorkilnError(
                "--trials counts the kernel search, which --graph-only leaves out."
            )
        if self.search not in SEARCHES:
            raise TensorkilnError(f"The search is {' or '.join(SEARCHES)}, not {self.search!r}.")
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 1 << 32:
            raise TensorkilnError(f"The seed is a whole number below 2^32, not {self.seed!r}.")

    def make_search(self) -> Search:
        return SEARCHES["random" if self.graph_only else self.search](self.seed)


class Tuner:
    """Tunes one model's kernels and then its graph, within a budget."""

    def __init__(
        self,
        tuned_model: TunedModel,
        device: Device,
        database: Database,
        settings: Settings,
        search: Search,
        started: float,
        observer: Observer = lambda stage, tasks: None,
    ) -> None:
        """Profiles the model. `started` is when the time budget began, by `time.monotonic`."""
        self._tuned_model, self._database, self._settings = tuned_model, database, settings
        self._started, self._observer = started, observer
        budget = settings.time_budget or (math.inf if settings.trials else DEFAULT_SECONDS)
        self._budget, self._end = budget, started + budget
        self._race_seconds = min(_RACE_SHARE * budget, 6) if budget < math.inf else 0

        self.measurer = Measurer(device, database, tuned_model.model_bytes)
        standing, _ = tuned_model.race(
            [tuned_model.native, tuned_model.untuned], self._race_seconds / 3
        )
        self._profile = standing.by_node(tuned_model.native)
        self._calls = {node: position for position, node in enumerate(self._profile)}
        for task in tuned_model.tasks:
            task.seconds = sum(self._profile[node] for node in task.nodes)
        self._kernels = KernelTuner(self.measurer, tuned_model.tasks, search)
        self._curve: list[tuple[float, float]] = []

    def run(self) -> Report:
        self._note("Starting")
        start = time.monotonic()
        if not self._settings.graph_only:
            self._tune_kernels()
        searching, trials = time.monotonic() - start, self.measurer.trials
        if not self._settings.graph_only:
            self._confirm_in_model()
        if self._budget == math.inf:
            self._end = time.monotonic() + max(searching * _GRAPH_SHARE, 10) + self._closing_seconds
        report = self._tune_graph()
        scale = report.pop("native_ms")
        return report | {
            "trials": trials,
            "search_seconds": searching,
            "seconds": time.monotonic() - self._started,
            "tasks": self._tasks(),
            "curve": [[moment, share * scale] for moment, share in self._curve],
        }

    @property
    def _build_seconds(self) -> float:
        """Estimates the time of a build in which many kernels are new."""
        return max(self._tuned_model.build_seconds, 0.1 * len(self._tuned_model.tasks))

    @property
    def _closing_seconds(self) -> float:
        racing = max(self._race_seconds, self._tuned_model.race_seconds(3))
        return 2 * (self._build_seconds + racing) + _PLOT_SECONDS

    def _tune_kernels(self) -> None:
        start, most = time.monotonic(), self._settings.trials
        unmeasured = len(self.graph_tuner().unmeasured())
        confirming = self._build_seconds + max(
            self._race_seconds, self._tuned_model.race_seconds(2)
        )
        while True:
            trials, now = self.measurer.trials, time.monotonic()
            pace = (now - start) / trials if trials >= ROUND_TRIALS else _TRIAL_SECONDS
            planning = min(1.5 * unmeasured * pace, _GRAPH_SHARE * self._budget)
            left = self._end - now - planning - confirming - self._closing_seconds
            count = min(
                max(left / pace, 0 if trials else 1), math.inf if most is None else most - trials
            )
            if count < 1 or not self._kernels.run_round(int(min(count, 1 << 20))):
                return
            self._note(f"Tuning kernels: {self.measurer.trials} trials")

    def _confirm_in_model(self) -> None:
        """Takes back each record that is slower inside the model than the default is."""
        tuned = [state for state in self._kernels.states if state.ratio < 1]
        if not tuned:
            return
        self._note("Timing the tuned kernels in the model")
        tuned_model = self._tuned_model
        builds = [tuned_model.native, tuned_model.build_native(self._database)]
        before, after = tuned_model.race(builds, self._race_seconds)
        for state in tuned:
            calls = [self._calls[node] for node in state.task.nodes]
            if np.median(after.laps[:, calls].sum(axis=1) / before.laps[:, calls].sum(axis=1)) > 1:
                self._kernels.revert(state)

    def graph_tuner(self) -> GraphTuner:
        tuned_model = self._tuned_model
        selection = tuned_model.native.selection
        profile = Profile.of(selection, self._profile)
        return GraphTuner(
            self.measurer,
            tuned_model.fused,
            tuned_model.target,
            selection,
            tuned_model.symbols,
            profile,
        )

    def best_choices(self, graph: GraphTuner, deadline: float) -> Choices:
        """Returns a plan's choices, once each change in them has paid inside the model.

        Taking a change back gives its neighbours other surroundings, and those that are left were
        partly lucky. So they race again, while there is time, until none is taken back.
        """
        choices, tuned_model, database = graph.best(deadline), self._tuned_model, self._database
        unplanned: Compiled | None = None
        for turn in range(_MOST_PLAN_RACES):
            if choices == graph.incumbents() or (turn and time.monotonic() >= deadline):
                break
            self._note("Timing the plan's layers in the model")
            unplanned = unplanned or tuned_model.build_native(database)
            builds = [unplanned, tuned_model.build_plan(graph.plan(choices)[0], database)]
            pairs = zip(builds, tuned_model.race(builds, self._race_seconds), strict=True)
            profiles = (Profile.of(x.selection, y.by_node(x)) for x, y in pairs)
            raced, choices = choices, graph.revised(choices, *profiles)
            if choices == raced:
                break
        return choices

    def _tune_graph(self) -> Report:
        tuned_model, database, graph = self._tuned_model, self._database, self.graph_tuner()
        now, deadline, trials = (
            time.monotonic(),
            self._end - self._closing_seconds,
            self.measurer.trials,
        )
        graph.measure(
            now + 0.65 * (deadline - now),
            lambda stage, done, total: self._note(f"{stage}: {done} of {total}"),
        )
        self._note("Planning the graph")
        plan, workloads = graph.plan(self.best_choices(graph, deadline))

        self._note("Timing the whole model")
        builds: list[Compiled] = [
            tuned_model.untuned,
            tuned_model.build_default(database),
            tuned_model.build_plan(plan, database),
        ]
        spare = min(self._end - time.monotonic() - _PLOT_SECONDS, 2 * self._race_seconds)
        untuned, unplanned, planned = (x.seconds for x in tuned_model.race(builds, spare))
        # The machine's speed has moved since the costs were taken, and the untuned build shows how.
        if builds[0] is tuned_model.native and (
            expected := graph.predicted_seconds(graph.untuned())
        ):
            plan.predicted_secs *= untuned / expected
        report = {
            "predicted_ms": plan.predicted_secs * 1e3,
            "measured_ms": planned * 1e3,
            "default_ms": unplanned * 1e3,
            "is_optimal": plan.is_optimal,
            "solving_seconds": graph.solving_seconds,
            "conversions": len(plan.conversions),
            "candidates": graph.candidate_count,
            "unmeasured": len(graph.unmeasured()),
            "trials": self.measurer.trials - trials,
        }

        kept, after = ("plan", planned) if planned <= unplanned else ("default", unplanned)
        if untuned < after and builds[0] is tuned_model.native:
            kept, after = "untuned", untuned
            plan, workloads = graph.plan(graph.untuned())
            for state in self._kernels.states:
                if state.task.version and state.ratio < 1:  # A plan has no say over versions.
                    self._kernels.revert(state)
        elif kept == "default":
            plan.kernels, plan.steps, plan.conversions = [], {}, []
        plan.run_secs = [after]
        database.add([plan], workloads)
        native = untuned if builds[0] is tuned_model.native else sum(self._profile.values())
        latencies = {"before_ms": untuned * 1e3, "after_ms": after * 1e3, "native_ms": native * 1e3}
        return latencies | {"kept": kept, "plan": report}

    def _note(self, stage: str) -> None:
        saved = sum(state.task.seconds * (1 - state.ratio) for state in self._kernels.states)
        share = 1 - saved / (sum(self._profile.values()) or 1)
        self._curve.append((time.monotonic() - self._started, share))
        self._observer(stage, self._tasks())

    def _tasks(self) -> list[Report]:
        return [
            {
                "task": state.task.title,
                "algorithm": (
                    state.incumbent.request if state.incumbent else state.task.choice
                ).algorithm,
                "count": len(state.task.nodes),
                "trials": len(state.history),
                "before_ms": state.task.seconds * 1e3,
                "after_ms": state.task.seconds * state.ratio * 1e3,
            }
            for state in sorted(self._kernels.states, key=lambda state: -state.task.seconds)
        ]
