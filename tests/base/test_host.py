import os

import pytest

from tensorkiln.base import host

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "37 36 0:33 /docker/1f /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct"

MACHINES = {
    "no control groups": ({}, None),
    "version 2 without a limit": (
        {
            "proc/self/cgroup": "0::/",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/cpu.max": "max 100000",
        },
        None,
    ),
    "version 2, limited by a parent": (
        {
            "proc/self/cgroup": "0::/jobs/mine",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/jobs/cpu.max": "150000 100000",
            "sys/fs/cgroup/jobs/mine/cpu.max": "400000 100000",
        },
        1.5,
    ),
    "version 1, inside a container's subtree": (
        {
            "proc/self/cgroup": "3:cpuset:/other\n2:cpu,cpuacct:/docker/1f/inner",
            "proc/self/mountinfo": V1_MOUNT,
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/inner/cpu.cfs_period_us": "100000",
        },
        3,
    ),
}


@pytest.mark.parametrize(("files", "quota"), MACHINES.values(), ids=MACHINES)
def test_cgroup_quota(tmp_path, files, quota):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cgroup_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "cores"), [(None, 4), (0.2, 1), (2.5, 3), (16, 4)])
def test_usable_cores_honour_affinity_and_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6})
    monkeypatch.setattr(host, "physical_cores", len)
    monkeypatch.setattr(host, "cgroup_quota", lambda: quota)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(("cpus", "cores"), [({0, 1, 2, 3, 4}, 3), ({0, 2}, 1), ({2, 3, 9}, 3)])
def test_the_hyperthreads_of_a_core_count_once(tmp_path, cpus, cores):
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4"]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings + "\n")
    assert host.physical_cores(cpus, tmp_path) == cores
