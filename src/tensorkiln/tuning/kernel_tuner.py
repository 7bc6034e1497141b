"""Tunes each kernel's schedule, in rounds that go where the model's latency can fall most."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.database.history import best_record
from tensorkiln.database.records import Record, kernel_key
from tensorkiln.tuning.harness import BuiltKernel, has_exact_times
from tensorkiln.tuning.measurer import Candidate, Measurer, TimingGroup, failure_of
from tensorkiln.tuning.search import Search
from tensorkiln.tuning.space import Point, Space, Start, defaults
from tensorkiln.tuning.tasks import Task

ROUND_TRIALS = 10
MARGIN = 0.985
"""A challenger has to take less than this share of the incumbent's time, twice."""
_EXACT_MARGIN = 0.9995
"""For simulated cycles, whose only noise is the rounding of a record."""
_HOPE = 0.1
"""The share of its time that a task which has had no round is expected to lose in one."""


@dataclass(eq=False)
class TaskState:
    task: Task
    space: Space
    history: dict[Point, float] = field(default_factory=dict)
    yardstick: BuiltKernel | None = None
    incumbent: BuiltKernel | None = None
    ratio: float = 1
    """The incumbent's time over the yardstick's."""
    idle_trials: int = 0
    """How many there have been since the incumbent won."""
    last_gain: float = 0
    is_exhausted: bool = False

    @property
    def promise(self) -> float:
        """Estimates the seconds that one more round is expected to take off the model's latency."""
        rounds, idle = len(self.history) / ROUND_TRIALS, self.idle_trials / ROUND_TRIALS
        hope = _HOPE / ((1 + idle) * (1 + rounds / 4))
        return self.task.seconds * self.ratio * (hope + self.last_gain / (1 + idle) ** 2)

    @property
    def margin(self) -> float:
        return _EXACT_MARGIN if has_exact_times(self.task.choice.problem.target) else MARGIN

    @property
    def first(self) -> Point:
        """Returns the yardstick's point."""
        return self.space.starts[self.task.choice.algorithm]

    def candidate(self, point: Point) -> Candidate:
        return Candidate(
            self.task.choice.problem, point.algorithm, self.task.sizes, point.decisions
        )


class KernelTuner:
    """Searches the tasks' schedules a round at a time, and records the winners."""

    def __init__(
        self, measurer: Measurer, tasks: Sequence[Task], search: Search, start: Start = defaults
    ) -> None:
        self._measurer, self._search = measurer, search
        self.states = [
            TaskState(x, Space(x.choice.problem, x.sizes, start, x.version)) for x in tasks
        ]
        for state in self.states:
            self._resume(state)

    def _resume(self, state: TaskState) -> None:
        problem, sizes = state.task.choice.problem, state.task.sizes
        for record in self._measurer.database.records_of(problem.workload, problem.target):
            # A record may be older than some decisions, which it then left at their defaults.
            start = state.space.starts.get(record.algorithm)
            defaults = dict(start.decisions) if start else {}
            point = Point.of(record.algorithm, defaults | record.decisions)
            is_same = (record.kernel_key, record.sizes) == (kernel_key(problem), sizes)
            if is_same and point in state.space:
                state.history[point] = record.ratio
                state.idle_trials = 0 if record.status == "won" else state.idle_trials + 1
        if won := best_record(self._measurer.database, problem, state.task.version):
            state.ratio = min(won[0].ratio, 1)

    def run_round(self, most_trials: int | None = None) -> list[TaskState]:
        """Gives one task to each machine. Returns those tasks, or none if all are exhausted."""
        self._search.learn((state.space, state.history) for state in self.states)
        proposals: dict[TaskState, list[Point]] = {}
        left = (
            ROUND_TRIALS * len(self._measurer.device.hardware)
            if most_trials is None
            else most_trials
        )
        for state in sorted(self.states, key=lambda state: -state.promise):
            if left <= 0 or len(proposals) == len(self._measurer.device.hardware):
                break
            if state.is_exhausted:
                continue
            state.history.setdefault(state.first, 1)
            points = self._search.propose(state.space, state.history, min(left, ROUND_TRIALS))
            # Built in one batch with the yardstick, which would leave the other cores idle.
            self._measurer.build(map(state.candidate, [state.first, *points]))
            if points and self.prepare(state):
                proposals[state], left = points, left - len(points)
            else:
                state.is_exhausted = True

        built, groups = {}, []
        for state, points in proposals.items():
            assert state.yardstick and state.incumbent
            built_kernels = self._measurer.build(map(state.candidate, points))
            state.history |= dict.fromkeys(points, float("inf"))
            state.idle_trials += len(points)
            built[state] = {p: each for p, each in zip(points, built_kernels, strict=True) if each}
            groups.append(TimingGroup(state.yardstick, list(built[state].values())))
        records = self._measurer.screen(groups)
        for state, tried in built.items():
            self._measurer.trials += len(set(tried.values()))
            state.history |= {point: records[each].ratio for point, each in tried.items()}
            leaders = sorted(tried.values(), key=lambda each: records[each].ratio)[:2]
            self._challenge(
                state, [x for x in leaders if records[x].ratio < state.ratio * state.margin]
            )
        return list(proposals)

    def prepare(self, state: TaskState) -> bool:
        """Builds the task's yardstick and incumbent, and says whether it can be tuned."""
        if state.yardstick:
            return True
        problem, first = state.task.choice.problem, state.first
        won = best_record(self._measurer.database, problem, state.task.version)
        stored = [Candidate.stored(*won, state.task.sizes)] if won else []
        yardstick, *others = self._measurer.build([state.candidate(first), *stored])
        incumbent = others[0] if others else None
        if yardstick and not incumbent:
            (record,) = self._measurer.contest([TimingGroup(yardstick, [yardstick])]).values()
            self._measurer.save({yardstick: _with_verdict(record, True)})
            yardstick, state.ratio = (yardstick if record.run_secs else None), 1
        state.yardstick, state.incumbent, state.is_exhausted = (
            yardstick,
            incumbent or yardstick,
            not yardstick,
        )
        state.history[first] = 1
        return yardstick is not None

    def _challenge(self, state: TaskState, challengers: Sequence[BuiltKernel]) -> None:
        yardstick, incumbent = state.yardstick, state.incumbent
        assert yardstick and incumbent
        challengers = [each for each in challengers if each not in (yardstick, incumbent)]
        if not challengers:
            return
        entrants = list(dict.fromkeys([yardstick, incumbent, *challengers]))
        records = self._measurer.contest([TimingGroup(yardstick, entrants)])
        winner = incumbent if records[incumbent].ratio <= 1 else yardstick
        bar = records[winner].ratio * state.margin
        for each in sorted(challengers, key=lambda each: records[each].ratio):
            if records[each].ratio >= bar:
                break
            if not (fault := self._measurer.check(each)):
                winner = each
                break
            records[each] = failure_of(each, fault)
        for each in entrants:
            point = Point.of(each.request.algorithm, each.decisions)
            state.history |= {point: records[each].ratio} if point in state.history else {}
        self._measurer.save(
            {each: _with_verdict(records[each], each == winner) for each in entrants}
        )
        if winner != incumbent:
            state.last_gain = 1 - min(records[winner].ratio / records[incumbent].ratio, 1)
            state.idle_trials = 0
        state.incumbent, state.ratio = winner, min(records[winner].ratio, 1)

    def revert(self, state: TaskState) -> None:
        """Goes back to the yardstick, because the incumbent was slower inside the model."""
        if self.prepare(state) and state.yardstick and state.incumbent:
            entrants = list(dict.fromkeys([state.yardstick, state.incumbent]))
            records = self._measurer.contest([TimingGroup(state.yardstick, entrants)])
            self._measurer.save(
                {x: _with_verdict(records[x], x == state.yardstick) for x in entrants}
            )
            state.incumbent, state.ratio = state.yardstick, 1


def _with_verdict(record: Record, has_won: bool) -> Record:
    if record.status != "failed":
        record.status = "won" if has_won else "lost"
    return record
