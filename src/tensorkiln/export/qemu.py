"""Builds the command that runs an AArch64 program on a machine of another architecture."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from tensorkiln.base.errors import ToolError

ARCHITECTURE = "aarch64"

_LOADER = "lib/ld-linux-aarch64.so.1"
_SYSROOTS = ("/usr/aarch64-linux-gnu", "/usr/aarch64-linux-gnu/sys-root", "/")
_CPUS = {
    "cortex-a72": {"neon"},
    "neoverse-n1": {"neon", "lse", "fullfp16", "dotprod"},
}


def qemu_command(features: Collection[str]) -> list[str]:
    """Returns the command that starts qemu.

    It emulates the least CPU with these features, so that a stray instruction faults.
    """
    program = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    if program is None:
        raise ToolError(
            "Running code for aarch64 on this machine needs qemu-aarch64. Install it (on Debian, "
            "`apt-get install qemu-user`), or compile for this machine, with the target 'llvm'."
        )
    cpu = next((name for name, own in _CPUS.items() if own.issuperset(features)), "max")
    return [program, "-cpu", cpu, "-L", _sysroot()]


def _sysroot() -> str:
    given = os.environ.get("QEMU_LD_PREFIX")
    folders = [given] if given else _SYSROOTS
    for folder in folders:
        if Path(folder, _LOADER).exists():
            return folder
    raise ToolError(
        f"qemu-aarch64 needs the C library for aarch64, and there is no {_LOADER} in "
        f"{' or '.join(folders)}. Install it (on Debian, `apt-get install libc6-arm64-cross`), "
        "or set QEMU_LD_PREFIX to a folder that has it."
    )
