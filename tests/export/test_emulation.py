"""Packages for AArch64, under qemu."""

from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError, InternalError, PackageError, ToolError
from tensorkiln.export.emulated import EmulatedExecutable, open_executable
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.model import package_of
from tests.export.models import LOOKUP, lookup_feeds
from tests.support.models import Fed, assert_matches, random, reference, single_node
from tests.support.tools import CORTEX_A72, NEOVERSE_N1, needs_emulator

pytestmark = needs_emulator


@pytest.fixture(scope="module")
def package():
    return package_of(tk.compile(LOOKUP, CORTEX_A72))


def test_dynamic_and_data_dependent_shapes(package):
    executable = EmulatedExecutable(package, 2)
    for length in (5, 0, 3000, 1):
        feeds = lookup_feeds(length)
        assert_matches(executable.run(feeds), reference(LOOKUP, feeds))


def test_it_counts_launches_and_times_calls(package):
    executable = EmulatedExecutable(package, 1)
    executable.run(lookup_feeds(4))
    assert executable.launches == len(package.manifest.calls)
    nanoseconds, launches = executable.time_calls(lookup_feeds(4)).T
    assert (nanoseconds > 0).all()
    assert (launches == 1).all()
    assert executable.launches == 2 * len(package.manifest.calls)


def test_the_code_sees_what_allocate_gave_and_fails_as_native_code_does(package):
    bad = lookup_feeds(4) | {"index": np.array([0, 1, 99, 2])}
    messages = []
    for executable in (open_executable(package_of(tk.compile(LOOKUP)), 1), emulated(package)):
        with pytest.raises(InputError, match="Gather") as failure:
            executable.run(bad)
        messages.append(str(failure.value))
        assert_matches(executable.run(lookup_feeds(4)), reference(LOOKUP, lookup_feeds(4)))
    assert messages[0] == messages[1]

    # The code is for fewer elements than this manifest claims, so the rest stay as they were given.
    model, feeds = single_node("Neg", Fed(random(4)))
    short = package_of(tk.compile(model, CORTEX_A72))
    executable = emulated(short, outputs=(replace(short.manifest.outputs[0], shape=(6,)),))
    executable.allocate = lambda shape, dtype: np.full(shape, 7, dtype)
    assert executable.run(feeds)[0].tolist() == [*-feeds["x0"], 7, 7]


def emulated(package, **fields):
    return EmulatedExecutable(replace(package, manifest=replace(package.manifest, **fields)), 1)


def test_an_instruction_that_the_cpu_lacks_faults():
    operands = Fed(random(8, 64, dtype=np.int8)), random(64, 32, dtype=np.int8)
    model, feeds = single_node("MatMulInteger", *operands)
    package = package_of(tk.compile(model, NEOVERSE_N1))
    assert_matches(emulated(package).run(feeds), reference(model, feeds))
    on_cortex_a72 = emulated(package, cpu_features=("neon",))
    for _ in range(2):  # The second call gets a new process.
        with pytest.raises(InternalError, match="Illegal instruction"):
            on_cortex_a72.run(feeds)


def test_nothing_is_emulated_unless_asked():
    with pytest.raises(PackageError, match="built for aarch64"):
        tk.compile(LOOKUP, CORTEX_A72).run(lookup_feeds(2))
    assert type(open_executable(package_of(tk.compile(LOOKUP)), 1)) is Executable


@pytest.mark.parametrize(
    ("variable", "advice"), [("PATH", "qemu-user"), ("QEMU_LD_PREFIX", "libc6-arm64-cross")]
)
def test_what_is_missing_is_named(package, monkeypatch, tmp_path, variable, advice):
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(ToolError, match=f"apt-get install {advice}"):
        EmulatedExecutable(package, 1)
