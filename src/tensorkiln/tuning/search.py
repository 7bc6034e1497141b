"""Chooses which schedules of a space to measure next."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, zip_longest
from typing import Protocol

from tensorkiln.tuning.cost_model import CostModel
from tensorkiln.tuning.space import Features, Point, Space

_PARENTS = 6
_POPULATION = 96
_GENERATIONS = 3
_SHARES = 0.3, 0.3, 0.3
"""Of a batch, what the model picks from all offspring, from each algorithm's, and from `_DRAWS`
uniform draws. It has no say in the rest, so that its mistakes are found."""
_DRAWS = 128
_NEAR = 0.3
"""The share of that rest which changes the fastest schedule. More would miss a far better one."""
_APART = 2
_MOST_DRAWS = 400

History = Mapping[Point, float]
"""Each measured point's time over its task's yardstick's. Infinity for one that failed."""


class Search(Protocol):
    def learn(self, histories: Iterable[tuple[Space, History]]) -> None: ...

    def propose(self, space: Space, history: History, count: int) -> list[Point]:
        """Proposes points that are not in `history`, or none if the space is exhausted."""


def _fresh(points: Iterable[Point], history: History, count: int) -> list[Point]:
    found: dict[Point, None] = {}
    for point in points:
        if len(found) >= count:
            break
        if point not in history:
            found[point] = None
    return list(found)


class RandomSearch:
    def __init__(self, seed: int) -> None:
        self._generator = random.Random(seed)

    def learn(self, histories: Iterable[tuple[Space, History]]) -> None:
        """Learns nothing."""

    def propose(self, space: Space, history: History, count: int) -> list[Point]:
        draws = (space.draw(self._generator) for _ in range(_MOST_DRAWS))
        return _fresh(chain(space.starts.values(), draws), history, count)


class EvolutionarySearch:
    """Breeds from the fastest schedules so far, with a cost model as the judge."""

    def __init__(self, seed: int) -> None:
        self._generator, self.model = random.Random(seed), CostModel(seed)
        self._champions: list[Point] = []
        """The fastest schedule of each task. Similar kernels have similar ones."""

    def learn(self, histories: Iterable[tuple[Space, History]]) -> None:
        samples: list[tuple[Features, float]] = []
        self._champions = []
        for space, history in histories:
            best = min(history.values(), default=float("inf"))
            if best < 1:
                self._champions.append(min(history, key=history.__getitem__))
            for point, ratio in history.items() if best < float("inf") else ():
                if features := space.features(point):
                    samples.append((features, best / ratio))
        self.model.learn(samples)

    def propose(self, space: Space, history: History, count: int) -> list[Point]:
        generator = self._generator
        ranked = sorted(history, key=history.__getitem__) or [*space.starts.values()]
        # An algorithm that started badly may still end up the fastest.
        leaders = {point.algorithm: point for point in reversed(ranked)}.values()
        parents = list(dict.fromkeys([*ranked[:_PARENTS], *leaders]))
        chosen = _fresh(space.starts.values(), history, count)
        if self.model.is_trained:
            draws = self._ranked([space.draw(generator) for _ in range(_DRAWS)], space, {})
            draws = _in_turns(draws)
            bred = self._evolve(space, parents, draws[:_PARENTS])
            rankings = bred, _in_turns(x for x in bred if x not in history), draws
            for ranking, share in zip(rankings, accumulate(_SHARES), strict=True):
                chosen = _varied(chosen, ranking, history, round(count * share))

        def explore() -> Iterator[Point]:
            for _ in range(_MOST_DRAWS):
                is_near = generator.random() < _NEAR
                yield space.mutate(parents[0], generator) if is_near else space.draw(generator)

        return _fresh(chain(chosen, explore()), history, count)

    def _evolve(
        self, space: Space, parents: Sequence[Point], strangers: Sequence[Point]
    ) -> list[Point]:
        """Breeds points, and returns every one that it came across, the most promising first."""
        generator, scores = self._generator, dict[Point, float]()
        population = [*strangers, *filter(None, map(space.nearest, self._champions))]
        elite = [*parents, *population]
        for _ in range(_GENERATIONS):
            population += [
                space.mutate(generator.choice(elite), generator) for _ in range(_POPULATION)
            ]
            population = self._ranked(population, space, scores)
            elite = [*parents, *population[:_PARENTS], *_in_turns(population)[:_PARENTS]]
        return population

    def _ranked(
        self, points: Iterable[Point], space: Space, scores: dict[Point, float]
    ) -> list[Point]:
        """Adds the new points to `scores`, and returns all that it then has, the best first."""
        new = [point for point in dict.fromkeys(points) if point not in scores]
        scores |= zip(new, self.model.predict([space.features(x) or {} for x in new]), strict=True)
        return sorted(scores, key=lambda point: -scores[point])


def _in_turns(ranking: Iterable[Point]) -> list[Point]:
    """Orders points as the best of each algorithm, then the second best of each, and so on."""
    own: dict[str, list[Point]] = {}
    for point in ranking:
        own.setdefault(point.algorithm, []).append(point)
    return [point for turn in zip_longest(*own.values()) for point in turn if point]


def _varied(
    chosen: list[Point], ranking: Iterable[Point], history: History, count: int
) -> list[Point]:
    """Fills `chosen` up to `count` with the best points that differ enough.

    A model ranks one schedule's twins all alike.
    """
    chosen = list(chosen)
    for point in ranking:
        if len(chosen) >= count:
            break
        changes = (len(set(point.decisions) - set(other.decisions)) for other in chosen)
        if point not in history and min(changes, default=_APART) >= _APART:
            chosen.append(point)
    return chosen


SEARCHES: dict[str, Callable[[int], Search]] = {
    "guided": EvolutionarySearch,
    "random": RandomSearch,
}
