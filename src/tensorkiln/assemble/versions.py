"""Finds the versions of a kernel with an open dimension, which the host program chooses between."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.ir.index import Index, low
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.targets.kind import algorithms_of


class KernelVersion(NamedTuple):
    """Runs in place of a kernel when `margin`, in the kernel's own symbols, is not negative."""

    margin: Index
    request: KernelRequest


@lru_cache(maxsize=1024)
def offered_versions(request: KernelRequest) -> tuple[KernelVersion, ...]:
    problem = request.problem
    if request.is_library or request.is_on_device or not problem.workload.symbols:
        return ()
    return tuple(
        KernelVersion(
            most - extent,
            KernelRequest(problem, request.algorithm, None, tuple(sorted(decisions.items()))),
        )
        for extent, most, decisions in algorithms_of(problem.target)[request.algorithm].versions(
            problem
        )
        if not isinstance(extent, int) and low(extent) <= most
    )


def usable_versions(
    request: KernelRequest, kernels: Mapping[KernelRequest, Kernel]
) -> list[KernelVersion]:
    """Returns the versions that were built, and that can be called exactly as the kernel is.

    A tuned schedule may pack its weights in another way. They are then not stored twice.
    """
    general = kernels[request]
    return [
        version
        for version in offered_versions(request)
        if (built := kernels.get(version.request))
        and (built.operands, built.checks) == (general.operands, general.checks)
    ]
