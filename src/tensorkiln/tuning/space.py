"""Defines the schedules that a tuner may try for one kernel."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.versions import KernelVersion, offered_versions
from tensorkiln.graph import work
from tensorkiln.strategy.select import candidates
from tensorkiln.targets.common.algorithm import Algorithm, Decisions
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.operands import sizer

_ESTIMATE_MARGIN = 3
"""An algorithm whose estimate is more than this many times the best one's is left out."""
_DRAWS = 100

Start: TypeAlias = Callable[[Algorithm, Problem], Decisions]
Features: TypeAlias = Mapping[str, float]


class Point(NamedTuple):
    algorithm: str
    decisions: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, algorithm: str, decisions: Decisions) -> Point:
        return cls(algorithm, tuple(sorted(decisions.items())))


def defaults(algorithm: Algorithm, problem: Problem) -> Decisions:
    return algorithm.default_decisions(problem)


def plausible_algorithms(problem: Problem) -> list[str]:
    """Lists the algorithms whose estimate is near enough to the best one's, the best first."""
    found = candidates(problem, False)
    return [x.choice.algorithm for x in found if x.cycles <= _ESTIMATE_MARGIN * found[0].cycles]


class Space:
    """Holds the schedules of a kernel, or of one of its versions, which keeps its algorithm."""

    def __init__(
        self,
        problem: Problem,
        sizes: tuple[int, ...],
        start: Start = defaults,
        version: KernelVersion | None = None,
    ) -> None:
        self._problem, self._size = problem, sizer(problem.workload, sizes)
        self._features: dict[Point, Features | None] = {}
        self._values: dict[str, dict[str, list[int]]] = {}
        self.starts: dict[str, Point] = {}
        """Where the search begins, for each algorithm."""
        for name in [version.request.algorithm] if version else plausible_algorithms(problem):
            algorithm = algorithms_of(problem.target)[name]
            first = {
                **start(algorithm, problem),
                **dict(version.request.decisions if version else ()),
            }
            offered = dict(algorithm.space(problem, self._size))
            if offered_versions(KernelRequest(problem, name)):
                offered |= dict.fromkeys(algorithm.packing_decisions, ())
            self.starts[name] = Point.of(name, first)
            self._values[name] = {key: sorted({first[key], *offered.get(key, ())}) for key in first}
        outputs = problem.workload.reference.outputs
        self._whole = {
            "operations": work.operations_at(problem.workload, sizes),
            "results": sum(math.prod(map(self._size, x.shape)) for x in outputs),
        }

    def __contains__(self, point: Point) -> bool:
        values = self._values.get(point.algorithm)
        decisions = dict(point.decisions)
        return (
            values is not None
            and decisions.keys() == values.keys()
            and all(value in values[name] for name, value in decisions.items())
        )

    def features(self, point: Point) -> Features | None:
        """Returns all that a cost model sees of a point, or None if it is not worth a trial."""
        if point not in self._features:
            own, first = self._own(point), self._own(self.starts[point.algorithm]) or {}
            if own is None and point not in self.starts.values():
                self._features[point] = None
                return None
            own = own or dict(point.decisions)
            # How far it is from the default carries over from one kernel to the next.
            changes = {
                f"{k} change": (v + 1e-3) / (first[k] + 1e-3) for k, v in own.items() if k in first
            }
            decided = dict(self.starts[point.algorithm].decisions).items()
            distance = len(set(point.decisions) - set(decided))
            rank = list(self.starts).index(point.algorithm)
            others = {point.algorithm: 1, "algorithm rank": rank, "distance": distance}
            self._features[point] = {**own, **changes, **self._whole, **others}
        return self._features[point]

    def _own(self, point: Point) -> Features | None:
        decisions = dict(point.decisions)
        footprints = algorithms_of(self._problem.target)[point.algorithm].footprints(
            self._problem, decisions, self._size
        )
        return None if footprints is None else {**decisions, **footprints}

    def nearest(self, point: Point) -> Point | None:
        """Returns what another kernel's schedule comes to here, if that is worth a trial."""
        values, wanted = self._values.get(point.algorithm), dict(point.decisions)
        if values is None or values.keys() != wanted.keys():
            return None
        decisions = {k: min(v, key=lambda x: abs(x - wanted[k])) for k, v in values.items()}
        found = Point.of(point.algorithm, decisions)
        return None if self.features(found) is None else found

    def draw(self, generator: random.Random) -> Point:
        """Draws a point uniformly, among those of one random algorithm that are worth a trial."""
        name = generator.choice(list(self._values))
        for _ in range(_DRAWS):
            point = Point.of(name, {k: generator.choice(v) for k, v in self._values[name].items()})
            if self.features(point) is not None:
                return point
        return self.starts[name]

    def mutate(self, point: Point, generator: random.Random) -> Point:
        """Changes a few decisions, mostly to neighbouring values."""
        values = self._values[point.algorithm]
        free = [name for name, offered in values.items() if len(offered) > 1]
        for _ in range(_DRAWS if free else 0):
            decisions = dict(point.decisions)
            for name in generator.choices(free, k=generator.choice((1, 1, 2, 2, 3))):
                offered = values[name]
                near = offered.index(decisions[name]) + generator.choice((-2, -1, -1, 1, 1, 2))
                is_jump = generator.random() < 0.3 or not 0 <= near < len(offered)
                decisions[name] = generator.choice(offered) if is_jump else offered[near]
            if self.features(changed := Point.of(point.algorithm, decisions)) is not None:
                return changed
        return point
