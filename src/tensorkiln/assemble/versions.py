"""Finds the versions of a kernel with an open dimension, which the host program chooses between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.ir.index import Index, low
from tensorkiln.ir.node import substitute
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.targets.kind import algorithms_of


class KernelVersion(NamedTuple):
    """Runs in place of a kernel when `margin`, in the kernel's own symbols, is not negative."""

    margin: Index
    request: KernelRequest


Versions: TypeAlias = Mapping[KernelRequest, Sequence[KernelVersion]]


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


def version_at(request: KernelRequest, sizes: Sequence[int]) -> KernelVersion | None:
    """Returns the version that runs at these values of the workload's symbols, if one does."""
    values: dict[Index, int] = dict(zip(request.problem.workload.symbols, sizes, strict=False))
    offered = offered_versions(request)
    return next((each for each in offered if low(substitute(each.margin, values)) >= 0), None)


def can_stand_in(version: Kernel, general: Kernel) -> bool:
    """Says whether a version can be called exactly as its kernel is.

    A stored schedule may pack its weights in another way. They are then not stored twice.
    """
    return (version.operands, version.checks) == (general.operands, general.checks)
