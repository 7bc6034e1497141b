"""Tests that need a program or a library which `uv sync` alone does not install.

Without it they skip, and say what to install. Under `--no-skips`, as in CI, every skip fails.
"""

import importlib.util
import os
import shutil

import platformdirs
import pytest

from tensorkiln.base import host
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import system_compiler
from tensorkiln.offload.acl.installation import find_installation
from tensorkiln.offload.acl.shim import cxx_compiler
from tests.support import cuda_stand_in
from tests.support.targets import why_unavailable

CORTEX_A72 = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"
NEOVERSE_N1 = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
CUTLASS = platformdirs.user_cache_path("tensorkiln") / "cutlass"


def needs(is_present, what):
    """A mark for a test, or for `pytestmark`. `what` names the thing and how to get it."""
    return pytest.mark.skipif(not is_present, reason=f"needs {what}")


def succeeds(probe, *arguments):
    """Whether a function that looks for something finds it, rather than raise our error."""
    try:
        probe(*arguments)
    except TensorkilnError:
        return False
    return True


def needs_extra(extra, module):
    return needs(
        importlib.util.find_spec(module), f"the {extra} extra: uv sync --inexact --extra {extra}"
    )


needs_c_compiler = needs(system_compiler(host.architecture()), "a C compiler: apt-get install gcc")
needs_arm = needs(
    system_compiler("aarch64") and succeeds(qemu_command, ()),
    "qemu and a compiler for aarch64: apt-get install qemu-user g++-aarch64-linux-gnu",
)
needs_emulator = (
    needs_arm if host.architecture() != "aarch64" else needs(False, "a machine that is not aarch64")
)
needs_opencl = needs(not why_unavailable("opencl"), f"OpenCL: {why_unavailable('opencl')}")
needs_oclgrind = needs(
    shutil.which("oclgrind") and importlib.util.find_spec("pyopencl"),
    "Oclgrind and the opencl extra: apt-get install oclgrind",
)
needs_exporter = needs(
    os.environ.get("TENSORKILN_EXPORT_PYTHON") or importlib.util.find_spec("transformers"),
    "the dependency group export-models, here or in TENSORKILN_EXPORT_PYTHON",
)
needs_nvrtc = needs_extra("cuda", "cuda")
needs_cuda_stand_in = needs(
    cuda_stand_in.can_build() and importlib.util.find_spec("cuda"),
    "g++, cuda.h and the cuda extra: bash .ci/tools; uv sync --inexact --extra cuda",
)
needs_cutlass = needs(CUTLASS.exists(), "the headers of CUTLASS: bash .ci/cutlass")
needs_acl = needs(
    succeeds(find_installation) and succeeds(cxx_compiler) and succeeds(qemu_command, ()),
    "Arm Compute Library: bash .ci/tools; export TENSORKILN_ACL_ROOT=$(bash .ci/acl)",
)
