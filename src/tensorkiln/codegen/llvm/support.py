"""The code that every package carries beside its kernels. It is written in `support.ll`."""

from __future__ import annotations

from importlib.resources import files
from string import Template

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Module
from tensorkiln.ir.index import LIMIT
from tensorkiln.runtime.abi import ALIGNMENT, Context

MAIN = "tk_main"
"""The host program, which `tk_run` calls with its own arguments."""
RESERVE = "tk_reserve"
LAP = "tk_lap"
SITE = "tk_site"

_SPIN_NANOSECONDS = 2_000_000
"""Long enough to bridge serial kernels and back-to-back calls, as waking a thread is slow."""
_PIECES_PER_THREAD = 16

_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}


def support_ir(cpu: Cpu, openmp: bool = False) -> str:
    text = "".join(files(__package__).joinpath(x).read_text() for x in ("support.ll", "sites.ll"))
    declaration, pause = _PAUSES[cpu.architecture]
    module = Module(cpu)
    module.definitions.append(
        Template(text).substitute(
            {word.name: word.value for word in Context},
            DECLARE_PAUSE=declaration,
            PAUSE=pause,
            OPENMP=str(openmp).lower(),
            ALIGNMENT=ALIGNMENT,
            ALIGNMENT_MASK=ALIGNMENT - 1,
            MOST_BYTES=LIMIT,
            SPIN_NANOSECONDS=_SPIN_NANOSECONDS,
            PIECES_PER_THREAD=_PIECES_PER_THREAD,
        )
    )
    return module.text()
