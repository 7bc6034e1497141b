"""Keeps a graph compiled for each set of weights that it is called with.

torch hands a graph its weights at every call. It uses one graph for all the instances of a class,
and so, after a graph break, for all the layers of a model.
"""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tensorkiln.pytorch.watching import WATCH, Fingerprint, address_of, is_marked
from tensorkiln.runtime.model import Model

MOST_BUILDS = 128
"""With more sets of weights alive than this, the weights in which they differ become inputs."""
BRIEF_CALLS = 8
"""A build that served fewer calls before its weights changed was not worth compiling."""
MOST_BRIEF_BUILDS = 3
"""A weight that has ended this many such builds becomes an input."""


@dataclass(eq=False)
class WeightedBuild:
    model: Model
    constants: dict[int, Fingerprint]
    """The weights that are compiled in, by their position among the graph's."""
    fed: list[int]
    """The positions of the others, which are inputs."""
    calls: int = 0


@dataclass
class _WeightSet:
    build: WeightedBuild
    markings: int
    """The watch's count when the weights were last known to be the build's."""
    storages: list["weakref.ref[torch.UntypedStorage]"]
    """Those of the constants. The set is forgotten when one of them is freed."""


class WeightedBuilds:
    """Finds or compiles the build for some weights. A build lasts as long as its weights do."""

    def __init__(self, compile_with: Callable[[Mapping[int, torch.Tensor]], Model]) -> None:
        self._compile_with = compile_with
        self._sets: dict[tuple[int, ...], _WeightSet] = {}
        self._brief: list[dict[int, Fingerprint]] = []
        """The constants of the brief builds that have ended since the last compile."""
        self._strikes = Counter[int]()
        self._fed: set[int] = set()
        self._lock = threading.Lock()

    def build_for(self, weights: Sequence[torch.Tensor]) -> WeightedBuild:
        """Returns a build whose constants are what these weights hold now."""
        known = self._sets.get(self._addresses(weights))
        if (
            known is None
            or not all(map(is_marked, map(weights.__getitem__, known.build.constants)))
            or known.markings != WATCH.markings
        ):
            with self._lock:
                known = self._examine(weights)
        known.build.calls += 1
        return known.build

    def _addresses(self, weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
        addresses = list(map(address_of, weights))
        for position in tuple(self._fed):
            addresses[position] = 0
        return tuple(addresses)

    def _examine(self, weights: Sequence[torch.Tensor]) -> _WeightSet:
        watched = {n: x for n, x in enumerate(weights) if n not in self._fed}
        found, markings = WATCH.fingerprints(watched)
        builds = [known.build for known in list(self._sets.values())]
        build = next((x for x in builds if x.constants == found), None)
        if build is None:
            self._forget(self._addresses(weights))
            _warn_of_unwatched(len(watched) - len(found))
            self._feed_restless(found)
            constants = {n: x for n, x in found.items() if n not in self._fed}
            model = self._compile_with({n: weights[n] for n in constants})
            fed = [n for n in range(len(weights)) if n not in constants]
            build = WeightedBuild(model, constants, fed)
        addresses = self._addresses(weights)
        storages = [
            weakref.ref(weights[n].untyped_storage(), lambda _: self._forget(addresses))
            for n in build.constants
        ]
        known = self._sets[addresses] = _WeightSet(build, markings, storages)
        return known

    def _forget(self, addresses: tuple[int, ...]) -> None:
        known = self._sets.pop(addresses, None)
        if known and known.build.calls < BRIEF_CALLS:
            self._brief.append(known.build.constants)

    def _feed_restless(self, found: Mapping[int, Fingerprint]) -> None:
        """Makes inputs of the weights that change too often to be worth compiling in."""

        def changed(earlier: Iterable[Mapping[int, Fingerprint]]) -> set[int]:
            return {n for constants in earlier for n, x in constants.items() if found.get(n) != x}

        brief, self._brief = self._brief, []
        self._strikes.update(changed(brief))
        restless = {n for n, strikes in self._strikes.items() if strikes >= MOST_BRIEF_BUILDS}
        if len(self._sets) >= MOST_BUILDS:
            restless |= changed(known.build.constants for known in list(self._sets.values()))
        if restless - self._fed:
            self._fed |= restless
            self._sets.clear()


def _warn_of_unwatched(count: int) -> None:
    if count:
        warnings.warn(
            f"{count} of the weights share their memory, perhaps with NumPy or another process, so "
            "Tensorkiln reads them at every call, which is slower. Give each its own with "
            "`weight.data = weight.data.clone()`.",
            stacklevel=2,
        )
