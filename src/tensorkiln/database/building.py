"""Builds the kernels that a history chose, and their versions.

A stored schedule comes from outside, so it may not build. The default then takes its place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tensorkiln.assemble.kernels import KernelRequest, attempt_kernels, build_kernels
from tensorkiln.assemble.versions import KernelVersion, Versions, can_stand_in, offered_versions
from tensorkiln.base.notices import warn
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.database.history import ChosenKernel, TuningHistory
from tensorkiln.graph.ir import Node
from tensorkiln.strategy.select import default_choice
from tensorkiln.targets.common.kernel import Kernel


@dataclass(frozen=True)
class BuiltKernels:
    """Holds what each node runs in the end, with the code of those kernels and their versions."""

    chosen: Mapping[Node, ChosenKernel]
    versions: Versions
    kernels: Mapping[KernelRequest, Kernel]


def build_chosen(
    chosen: Mapping[Node, ChosenKernel],
    history: TuningHistory,
    listings: bool,
    progress: Callable[[int, int], None],
) -> BuiltKernels:
    builder = _Builder(listings, progress)
    stored = {x.request: node for node, x in chosen.items() if x.request.trace is not None}
    failed = builder.attempt(stored)
    with deep_recursion():
        chosen = {
            node: ChosenKernel(KernelRequest(*default_choice(x.request.problem)))
            if x.request in failed
            else x
            for node, x in chosen.items()
        }

    nodes = {x.request: node for node, x in chosen.items()}
    offers = [(request, each) for request in nodes for each in offered_versions(request)]
    tuned = {each: won for _, each in offers if (won := history.tuned_version(each))}
    builder.attempt({tuned[each]: nodes[request] for request, each in offers if each in tuned})
    builder.build([*nodes, *(each.request for _, each in offers if each not in tuned)])
    # Only a kernel's code shows whether a tuned version can serve it.
    wanted = [
        (request, each._replace(request=tuned[each]))
        if each in tuned and builder.serves(tuned[each], request)
        else (request, each)
        for request, each in offers
    ]
    builder.build(each.request for _, each in wanted)

    versions: dict[KernelRequest, list[KernelVersion]] = {request: [] for request in nodes}
    for request, each in wanted:
        if builder.serves(each.request, request):
            versions[request].append(each)
    return BuiltKernels(chosen, versions, builder.kernels)


@dataclass
class _Builder:
    listings: bool
    progress: Callable[[int, int], None]
    kernels: dict[KernelRequest, Kernel] = field(default_factory=dict)

    def build(self, requests: Iterable[KernelRequest]) -> None:
        if missing := [each for each in requests if each not in self.kernels]:
            self.kernels |= build_kernels(missing, self.listings, self.progress)

    def attempt(self, stored: Mapping[KernelRequest, Node]) -> set[KernelRequest]:
        """Builds stored schedules, and returns those that fail, with a warning for each."""
        if not stored:
            return set()
        kernels, errors = attempt_kernels([*stored], self.listings, self.progress)
        self.kernels |= kernels
        for request, error in errors.items():
            warn(
                f"The stored schedule for {', '.join(stored[request].sources[:1])} does not build, "
                f"so the default is used: {str(error).splitlines()[-1]} `validate --prune` removes "
                "such records."
            )
        return set(errors)

    def serves(self, version: KernelRequest, general: KernelRequest) -> bool:
        built = self.kernels.get(version)
        return built is not None and can_stand_in(built, self.kernels[general])
