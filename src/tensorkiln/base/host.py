"""Finds this machine's processor, its caches, and the cores that this process may use."""

import ctypes
import math
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from tensorkiln.base.affinity import allowed_cpus

_AT_HWCAP, _AT_HWCAP2 = 16, 26
AARCH64_CAPABILITY_BITS = {
    "neon": (_AT_HWCAP, 1),
    "lse": (_AT_HWCAP, 8),
    "fullfp16": (_AT_HWCAP, 10),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def cpu_name() -> str:
    """Returns LLVM's name for this processor."""
    from tensorkiln.base.llvm import llvm

    return str(llvm.get_host_cpu_name())


@cache
def cpu_features() -> frozenset[str]:
    """Returns what this processor and its operating system can execute, by LLVM's names."""
    if architecture() == "aarch64":
        return _aarch64_features()
    from tensorkiln.base.llvm import llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _aarch64_features() -> frozenset[str]:
    # The kernel's capability words are the authority on AArch64, and emulators fill them in too.
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return frozenset(
        name for name, (word, bit) in AARCH64_CAPABILITY_BITS.items() if getauxval(word) >> bit & 1
    )


@cache
def data_cache_bytes(level: int) -> int | None:
    """Returns the size of a core's data cache at `level`, if the kernel tells it."""
    for folder in Path(f"/sys/devices/system/cpu/cpu{min(allowed_cpus())}/cache").glob("index*"):
        if _read(folder / "level") == str(level) and _read(folder / "type") != "Instruction":
            kibibytes = _read(folder / "size").removesuffix("K")
            if kibibytes.isdecimal() and int(kibibytes):
                return int(kibibytes) * 1024
    return None


def usable_cores() -> int:
    """Counts the cores that this process can keep busy, given its CPU affinity and CPU quota."""
    cores, quota = physical_cores(allowed_cpus()), cgroup_quota()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def physical_cores(cpus: Iterable[int], root: Path = Path("/")) -> int:
    """Counts the hyperthreads of a core once, as they share its vector units and caches."""
    return len({_siblings(cpu, root) for cpu in cpus})


@cache
def _siblings(cpu: int, root: Path) -> str:
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    return _read(topology / "thread_siblings_list") or str(cpu)


def cgroup_quota(root: Path = Path("/")) -> float | None:
    """Returns the tightest CPU quota, in cores, of this process's control group and those above."""
    quotas = (_quota_of(folder) for folder in _cgroup_folders(root))
    return min((quota for quota in quotas if quota is not None), default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    groups: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        group = groups.get(filesystem.partition(" ")[0])
        if group is None:
            continue
        # A container sees only its own subtree, mounted as though it were the whole hierarchy.
        subtree, mount_point = mount.split(" ")[3:5]
        below = group.relative_to(subtree) if group.is_relative_to(subtree) else PurePosixPath()
        for level in (below, *below.parents):
            yield root / mount_point.lstrip("/") / level


def _quota_of(folder: Path) -> float | None:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
    ]
    # No limit is spelled "max" in version 2 and "-1" in version 1.
    if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
