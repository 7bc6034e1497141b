"""An offloaded model saves, loads and exports like any other."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.export.c_library import export_package
from tensorkiln.export.qemu import qemu_command
from tensorkiln.offload.acl.installation import ROOT_VARIABLE
from tensorkiln.runtime.model import package_of
from tests.export.c_api import run_example
from tests.offload.acl.nets import ACL, joined
from tests.support.models import assert_matches, onnx_runtime, random
from tests.support.tools import needs_acl, needs_extra

pytestmark = needs_acl


def classifier(n):
    """Two regions, with our own code between them."""
    x = n.Relu(n.Conv(n.floats(1, 3, 12, 12), random(8, 3, 3, 3), random(8)))
    x = n.Tanh(n.MaxPool(x, kernel_shape=[2, 2]))
    return n.Gemm(n.Flatten(n.GlobalAveragePool(x)), random(8, 12), random(12))


MODEL, FEEDS, _ = joined({"net": classifier})


@pytest.fixture(scope="module")
def compiled():
    model = tk.compile(MODEL, ACL)
    assert [call.algorithm for call in package_of(model).manifest.calls].count("acl") == 2
    return model


def test_a_package_runs_in_a_new_process_with_an_empty_cache(compiled, tmp_path):
    compiled.save(tmp_path / "net.tkm")
    np.savez(tmp_path / "inputs.npz", **FEEDS)
    command = ["run", "net.tkm", "--inputs", "inputs.npz", "--outputs", "outputs.npz"]
    done = subprocess.run(
        [sys.executable, "-m", "tensorkiln", *command],
        cwd=tmp_path,
        env=os.environ | {"TENSORKILN_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert_matches(list(outputs.values()), onnx_runtime(MODEL, FEEDS))


def test_a_package_says_what_to_install(compiled, tmp_path):
    package = package_of(compiled)
    core, *others = package.manifest.libraries
    missing = replace(core, soname=f"{core.soname}.absent")
    manifest = replace(package.manifest, libraries=(missing, *others))
    with pytest.raises(tk.TensorkilnError, match=f"Arm Compute Library 20.08.*{ROOT_VARIABLE}"):
        export_package(replace(package, manifest=manifest), tmp_path, "net")


@pytest.mark.parametrize(
    "linker", ["system", pytest.param("zig", marks=needs_extra("export", "ziglang"))]
)
def test_the_exported_example_runs(compiled, tmp_path, monkeypatch, linker):
    emulator = qemu_command(["neon"])
    if linker == "zig":
        monkeypatch.setenv("PATH", str(tmp_path))
    exported = export_package(package_of(compiled), tmp_path / "out", "net")
    names = [path.name for path in exported.dependencies]
    assert names[:-1] == ["libarm_compute_core.so.20", "libarm_compute.so.20"]
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    expected = onnx_runtime(MODEL, FEEDS)
    results = run_example([*emulator, moved / "net_example"], 1, FEEDS, expected, tmp_path)
    assert_matches(results, expected)
