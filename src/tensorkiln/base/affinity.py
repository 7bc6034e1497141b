"""Finds the CPUs that this process was given, which may be more than the calling thread has.

When asked to bind its threads, OpenMP pins the thread that loads it to its first *place*, and
every thread and process that this one starts inherits that. Its places were made from the CPUs
that the process had before, so they still obey `taskset` and control groups.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_RUNTIME = re.compile(rb" (/(?:.*/)?lib[gi]?omp5?(?:-\w+)?\.so[.\d]*)$", re.MULTILINE)
"""A line of a process's memory map. A wheel's own copy has a hash in its name."""


def allowed_cpus() -> set[int]:
    own = os.sched_getaffinity(0)
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return own
    binders = (places for places in map(_places, _openmp_runtimes()) if places[:1] == [own])
    return own.union(*(place for places in binders for place in places))


@contextlib.contextmanager
def unpinned() -> Iterator[bool]:
    """Gives the calling thread all of `allowed_cpus` meanwhile. Yields whether it had fewer."""
    own, allowed = os.sched_getaffinity(0), allowed_cpus()
    if own == allowed:
        yield False
        return
    try:
        os.sched_setaffinity(0, allowed)
        yield True
    finally:
        os.sched_setaffinity(0, own)


def _openmp_runtimes() -> Iterator[ctypes.CDLL]:
    with contextlib.suppress(OSError):
        for path in set(_OPENMP_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            yield ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)


def _places(runtime: ctypes.CDLL) -> list[set[int]]:
    if not hasattr(runtime, "omp_get_num_places"):  # It is older than OpenMP 4.5.
        return []
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
