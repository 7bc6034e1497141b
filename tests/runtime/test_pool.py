"""Where the pool's threads run, and in which floating-point mode."""

import ctypes.util
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base import host
from tensorkiln.export.c_library import export_package
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import BESIDE_ITSELF, find_compiler
from tensorkiln.runtime.model import package_of
from tests.runtime.scenarios import run_script
from tests.support.models import make_model, node
from tests.support.tools import CORTEX_A72, needs, needs_c_compiler, needs_emulator

CPUS = sorted(os.sched_getaffinity(0))
CORES = host.usable_cores()
RESULTS = 20 << 20

needs_openmp = needs(ctypes.util.find_library("gomp"), "libgomp: apt-get install libgomp1")
needs_two_cores = needs(CORES > 1, "two cores")

PINNED = """
    import ctypes, os, sys
    import numpy as np
    import tensorkiln as tk
    from tensorkiln.base import host
    from tensorkiln.assemble import workers

    def report():
        before = set(os.listdir("/proc/self/task"))
        model.run({"x": np.ones(1, np.float32)})  # It has no use for the workers yet.
        model.run({"x": np.ones(1 << 20, np.float32)})
        (started,) = set(os.listdir("/proc/self/task")) - before
        worker = workers.Worker()
        masks = map(os.sched_getaffinity, (0, int(started), worker._process.pid))
        print(host.usable_cores(), *map(len, masks), flush=True)
        worker.stop()

    os.sched_setaffinity(0, map(int, sys.argv[2:]))
    model = tk.load(sys.argv[1], threads=2)
    ctypes.CDLL("libgomp.so.1")
    report()
    if os.fork() == 0:
        report()
        os._exit(0)
    os.wait()
"""


def halving(target="llvm"):
    feeds, constants = {"x": np.ones(1, np.float32)}, {"half": np.float32(0.5)}
    source = make_model([node("Mul", "x half", "y")], feeds, "y", constants, {"x": ("n",)})
    return tk.compile(source, f"{target} -num-cores=2")


@needs_openmp
@needs_two_cores
@pytest.mark.parametrize(
    ("given", "cores"), [(CPUS, CORES), (CPUS[-1:], 1)], ids=["all", "taskset"]
)
def test_openmp_pins_only_its_caller(tmp_path, given, cores):
    halving().save(tmp_path / "model.tkm")
    printed = run_script(
        PINNED,
        *(tmp_path / "model.tkm", *given),
        OMP_PROC_BIND="true",
        OMP_PLACES="threads",
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert printed.splitlines() == [f"{cores} 1 {len(given)} {len(given)}"] * 2


def run_pool_user(folder, target, *flags, **environment):
    package = package_of(halving(target))
    architecture = package.manifest.architecture
    library = export_package(package, folder, "halving").library
    source = str(Path(__file__).with_name("pool_user.c"))
    arguments = ("-O1", "-I.", source, library.name, *BESIDE_ITSELF, *flags, "-o", "user")
    find_compiler(architecture).run(folder, *arguments)
    emulator = qemu_command(()) if architecture != host.architecture() else ()
    printed = subprocess.check_output([*emulator, folder / "user"], env=environment)
    return list(map(int, printed.split()))


@pytest.mark.parametrize(
    "cpu",
    [
        pytest.param("llvm", marks=needs_c_compiler),
        pytest.param(CORTEX_A72, marks=[needs_emulator, pytest.mark.full]),
    ],
)
def test_workers_follow_the_callers_floating_point_mode(tmp_path, cpu):
    assert run_pool_user(tmp_path, cpu, "-DTHREADS=3")[:3] == [RESULTS, 0, RESULTS]


@needs_c_compiler
@needs_openmp
@needs_two_cores
def test_an_export_is_not_pinned_with_its_caller(tmp_path):
    flags = ("-DTHREADS=2", "-Wl,--no-as-needed", "-l:libgomp.so.1")
    printed = run_pool_user(tmp_path, "llvm", *flags, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert printed[3:] == [1, len(CPUS)]
