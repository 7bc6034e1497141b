"""Solves partitioned Boolean quadratic problems: one option for each variable, at the least cost.

A variable with at most two neighbours is folded into them exactly, which is all that chains and
residual networks need. What remains is searched by branch and bound, for a limited time.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.base.dtypes import Array


@dataclass
class Pbqp:
    """Holds the costs of options and of pairs of options, which may be infinite but never NaN."""

    costs: dict[int, Array] = field(default_factory=dict)
    edges: dict[int, dict[int, Array]] = field(default_factory=dict)
    """`edges[a][b]` has a row for each option of `a`, and `edges[b][a]` is its transpose."""

    def add_variable(self, costs: Sequence[float]) -> int:
        number = len(self.costs)
        self.costs[number], self.edges[number] = np.array(costs, np.float64), {}
        return number

    def add_edge(self, a: int, b: int, costs: Array) -> None:
        total = self.edges[a].get(b, 0) + np.asarray(costs, np.float64)
        self.edges[a][b], self.edges[b][a] = total, total.T

    def cost_of(self, options: Sequence[int]) -> float:
        own = sum(costs[options[a]] for a, costs in self.costs.items())
        pairs = (
            (a, b, costs) for a, row in self.edges.items() for b, costs in row.items() if a < b
        )
        return float(own + sum(costs[options[a], options[b]] for a, b, costs in pairs))


@dataclass(frozen=True)
class Solution:
    options: list[int]
    cost: float
    is_optimal: bool
    """Whether that is proven."""


def solve(problem: Pbqp, seconds: float, start: Sequence[int] | None = None) -> Solution:
    """Finds the cheapest options that it can, which are no worse than `start`.

    After one greedy pass, it takes at most `seconds`.
    """
    deadline, root = time.monotonic() + seconds, _Reduced.of(problem)
    root.reduce(list(root.costs))
    known = [root.copy().finish_greedily(), *([list(start)] if start is not None else [])]
    best = min(known, key=problem.cost_of)
    least = problem.cost_of(best)

    waiting: list[tuple[_Reduced, int, int]] = []

    def branch(state: _Reduced) -> None:
        variable = max(state.costs, key=lambda a: len(state.edges[a]))
        order = np.argsort(state.outlook(variable))
        waiting.extend((state, variable, int(option)) for option in reversed(order))

    if root.costs:
        branch(root)
    while waiting and time.monotonic() < deadline:
        parent, variable, option = waiting.pop()
        state = parent.copy()
        state.reduce(state.fix(variable, option))
        if state.bound() >= least:
            continue
        if state.costs:
            branch(state)
        else:
            best = state.options()
            least = problem.cost_of(best)
    return Solution(best, least, not waiting)


@dataclass
class _Reduced(Pbqp):
    """Holds what is left of a problem.

    Arrays are replaced and never changed, so copies share them.
    """

    spent: float = 0
    removed: list[tuple[int, tuple[int, ...], Array]] = field(default_factory=list)
    """Each variable that has gone, its neighbours then, and its best option for each of theirs."""

    @classmethod
    def of(cls, problem: Pbqp) -> _Reduced:
        return cls(dict(problem.costs), {a: dict(row) for a, row in problem.edges.items()})

    def copy(self) -> _Reduced:
        copy = _Reduced.of(self)
        copy.spent, copy.removed = self.spent, list(self.removed)
        return copy

    def _detach(self, variable: int) -> tuple[Array, dict[int, Array]]:
        for neighbour in self.edges[variable]:
            del self.edges[neighbour][variable]
        return self.costs.pop(variable), self.edges.pop(variable)

    def reduce(self, waiting: list[int]) -> None:
        while waiting:
            variable = waiting.pop()
            if variable not in self.costs:
                continue
            if len(self.edges[variable]) <= 2:
                waiting += self._fold(variable)
            elif np.count_nonzero(np.isfinite(self.costs[variable])) <= 1:
                waiting += self.fix(variable, int(self.costs[variable].argmin()))

    def _fold(self, variable: int) -> list[int]:
        table, edges = self._detach(variable)
        for axes, costs in enumerate(edges.values()):
            table = table[..., None] + costs.reshape(len(costs), *[1] * axes, -1)
        least, neighbours = table.min(axis=0), tuple(edges)
        self.removed.append((variable, neighbours, table.argmin(axis=0)))
        if len(neighbours) == 2:
            self.add_edge(neighbours[0], neighbours[1], least)
        elif neighbours:
            self.costs[neighbours[0]] = self.costs[neighbours[0]] + least
        else:
            self.spent += float(least)
        return list(neighbours)

    def fix(self, variable: int, option: int) -> list[int]:
        own, edges = self._detach(variable)
        self.spent += float(own[option])
        self.removed.append((variable, (), np.array(option)))
        for neighbour, costs in edges.items():
            self.costs[neighbour] = self.costs[neighbour] + costs[option]
        return list(edges)

    def outlook(self, variable: int) -> Array:
        """Returns each option's cost if every neighbour did what suits that option best."""
        rows = ((costs + self.costs[b]).min(axis=1) for b, costs in self.edges[variable].items())
        total: Array = sum(rows, self.costs[variable])
        return total

    def bound(self) -> float:
        total = self.spent
        for a, own in self.costs.items():
            later = (costs.min(axis=1) for b, costs in self.edges[a].items() if b > a)
            total += float(sum(later, own).min())
        return total

    def finish_greedily(self) -> list[int]:
        queue = [(-len(row), a) for a, row in self.edges.items()]
        heapq.heapify(queue)
        while queue:
            degree, variable = heapq.heappop(queue)
            if variable in self.costs and len(self.edges[variable]) != -degree:
                heapq.heappush(queue, (-len(self.edges[variable]), variable))
            elif variable in self.costs:
                self.reduce(self.fix(variable, int(self.outlook(variable).argmin())))
        return self.options()

    def options(self) -> list[int]:
        options = [0] * len(self.removed)
        for variable, neighbours, best in reversed(self.removed):
            options[variable] = int(best[tuple(options[b] for b in neighbours)])
        return options
