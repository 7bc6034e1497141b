"""Finds this machine's processor, its caches, and the cores that this process may use."""

import math
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from tensorkiln.base.affinity import allowed_cpus
from tensorkiln.base.cpu_features import aarch64_features, cpuid, x86_features


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def cpu_name() -> str:
    """Returns LLVM's name for this processor."""
    from tensorkiln.base.llvm import llvm

    return str(llvm.get_host_cpu_name())


def cpu_model() -> str:
    """Returns what tells this processor's design from others, without asking LLVM."""
    if architecture() == "x86_64":
        return f"{cpuid(0)} {cpuid(1)[0]}"  # Its vendor, and its family, model and stepping.
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return " ".join(sorted({line for line in lines if line.startswith("CPU ")}))


@cache
def cpu_features() -> frozenset[str]:
    """Returns the features for generated code that this machine can execute, by LLVM's names."""
    readers = {"x86_64": x86_features, "aarch64": aarch64_features}
    return readers.get(architecture(), frozenset)()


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
        is_for_something_else = filesystem.startswith("cgroup ") and not _names_cpu(filesystem)
        if group is None or is_for_something_else:
            continue
        # A container sees only its own subtree, mounted as though it were the whole hierarchy.
        subtree, mount_point = mount.split(" ")[3:5]
        below = group.relative_to(subtree) if group.is_relative_to(subtree) else PurePosixPath()
        for level in (below, *below.parents):
            yield root / mount_point.lstrip("/") / level


def _names_cpu(filesystem: str) -> bool:
    return "cpu" in filesystem.rpartition(" ")[2].split(",")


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
