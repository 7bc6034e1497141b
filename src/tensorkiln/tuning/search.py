"""Chooses which schedules of a space to measure next."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Protocol

from tensorkiln.tuning.cost_model import CostModel
from tensorkiln.tuning.space import Features, Point, Space

_PARENTS = 6
_POPULATION = 96
_GENERATIONS = 3
_EXPLORING = 0.2
"""The share of each batch that the model has no say in, so that its mistakes are found."""
_MOST_DRAWS = 400

History = Mapping[Point, float]
"""Each measured point's time over its task's anchor's. Infinity for one that failed."""


class Search(Protocol):
    def learn(self, histories: Iterable[tuple[Space, History]]) -> None: ...

    def propose(self, space: Space, history: History, count: int) -> list[Point]:
        """Points that are not in `history`. None at all means that the space is exhausted."""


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
        """It learns nothing."""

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
        parents = sorted(history, key=history.__getitem__)[:_PARENTS] or [*space.starts.values()]
        chosen = _fresh(space.starts.values(), history, count)
        if self.model.is_trained:
            guided = count - round(count * _EXPLORING)
            chosen = _fresh([*chosen, *self._evolve(space, parents)], history, guided)

        def explore() -> Iterator[Point]:
            for _ in range(_MOST_DRAWS):
                is_near = generator.random() < 0.7
                yield space.mutate(parents[0], generator) if is_near else space.draw(generator)

        return _fresh(chain(chosen, explore()), history, count)

    def _evolve(self, space: Space, parents: Sequence[Point]) -> list[Point]:
        """Every point that it came across, the most promising first."""
        generator, scores = self._generator, dict[Point, float]()
        population = [space.draw(generator) for _ in range(_POPULATION // 2)]
        borrowed = list(filter(None, map(space.nearest, self._champions)))
        population, elite = population + borrowed, [*parents, *borrowed]
        for _ in range(_GENERATIONS):
            population += [
                space.mutate(generator.choice(elite), generator) for _ in range(_POPULATION)
            ]
            new = [point for point in dict.fromkeys(population) if point not in scores]
            rows = [space.features(point) or {} for point in new]
            scores |= zip(new, self.model.predict(rows), strict=True)
            elite = [*parents, *sorted(scores, key=lambda point: -scores[point])[: 2 * _PARENTS]]
        # A little noise keeps a batch from being one schedule with its idle decisions changed.
        return sorted(scores, key=lambda point: generator.gauss(0, 0.01) - scores[point])


SEARCHES: dict[str, Callable[[int], Search]] = {
    "guided": EvolutionarySearch,
    "random": RandomSearch,
}
