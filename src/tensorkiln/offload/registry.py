"""Finds the back ends that a target names: our own, and those of installed distributions."""

from __future__ import annotations

import re
from functools import lru_cache

from tensorkiln.base.errors import PackageError, TargetError, TensorkilnError
from tensorkiln.base.plugins import Plugins
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import HOST_KIND
from tensorkiln.base.text import did_you_mean
from tensorkiln.offload.interface import Backend
from tensorkiln.runtime.shared_libraries import locate
from tensorkiln.targets.kind import algorithms_of, kind_of

LIBRARIES = Plugins(
    "tensorkiln.libraries",
    {
        "acl": "tensorkiln.offload.acl.backend:ArmComputeLibrary",
        "cublas": "tensorkiln.offload.nvidia.cublas:Cublas",
        "cudnn": "tensorkiln.offload.nvidia.cudnn:Cudnn",
        "dnnl": "tensorkiln.offload.dnnl:OneDnn",
    },
    TargetError,
)


def backends_of(target: Target) -> dict[str, Backend]:
    """Returns the target's back ends, in priority order.

    It raises `TargetError` for one that is unknown, missing or does not fit.
    """
    return {name: backend_for(name, target) for name in target.libs}


@lru_cache(maxsize=32)
def backend_for(name: str, target: Target) -> Backend:
    # Only a package that drives its device itself has the addresses and the stream to give.
    if target.has_device and not kind_of(target).device_support(target):
        raise TargetError(
            f"-libs={name}: no library is offered for {target.kind} yet. Leave -libs out, and "
            "every kernel is generated."
        )
    backend_class = _load(name)
    if backend_class.device != (target.kind if target.has_device else None):
        kind = backend_class.device or HOST_KIND
        raise TargetError(
            f"-libs={name}: that library is for the target {kind}, not {target.kind}. Leave it "
            f"out, or use '{kind} -libs={name}'."
        )
    if name in algorithms_of(target):  # A kernel and its records name either in the same field.
        raise TargetError(
            f"-libs={name}: Tensorkiln has an algorithm of that name. Rename the entry point."
        )
    try:
        backend = backend_class(target)
    except TensorkilnError as error:
        raise TargetError(f"-libs={name}: {error}") from None
    for library in backend.shared_libraries():
        try:
            locate(library, target.cpu.architecture)
        except PackageError as error:
            raise TargetError(f"-libs={name}: {error}") from None
    return backend


def _load(name: str) -> type[Backend]:
    loaded = LIBRARIES.load(name)
    if loaded is None:
        known = LIBRARIES.names()
        raise TargetError(
            f"The library {name!r} is unknown.{did_you_mean(name, known)} Install the Python "
            f"package that adds it to Tensorkiln, or name one of: {', '.join(known)}."
        )
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise TargetError(f"-libs={name}: a library's name must be a C identifier.")
    if not isinstance(loaded, type) or not issubclass(loaded, Backend):
        raise TargetError(f"-libs={name}: {loaded!r} is not a tensorkiln.offload.Backend class.")
    return loaded
