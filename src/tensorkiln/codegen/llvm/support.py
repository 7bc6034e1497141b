"""Provides the code that every package carries beside its kernels, starting from `support.ll`."""

from __future__ import annotations

from importlib.resources import files
from string import Template

from tensorkiln.base.cpu import Cpu
from tensorkiln.codegen.llvm.writer import Module
from tensorkiln.ir.index import LIMIT
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import ALIGNMENT, Context

MAIN = "tk_main"
"""The host program, which `tk_run` calls with its own arguments."""
RESERVE = "tk_reserve"
GROW = "tk_grow"
TRIM = "tk_trim"
LAP = "tk_lap"
POLL = "tk_poll"
STOPPED = "tk_stopped"
SITE = "tk_site"
REPLAYS = "tk_device_replays"
"""A device's own support code defines this. Unless it gives 0, the launches are skipped."""

_SPIN_NANOSECONDS = 2_000_000
"""Long enough to bridge serial kernels and back-to-back calls, as waking a thread is slow."""
_TURN_NANOSECONDS = 1_200_000
"""Just under the shortest slice that Linux gives on two cores or more."""
_BRIEF_NANOSECONDS = 200_000
"""A worker spins so long before it yields, which gives up the rest of its slice."""
_SHARED_NANOSECONDS = 100_000_000
"""A core counts as shared for so long after another thread has taken it."""
PIECES_PER_THREAD = 16
_WATCH_NANOSECONDS = 200_000_000
"""Asking takes the GIL, for which a busy Python thread can make the caller wait 5 ms."""
_LAUNCHES_PER_POLL = 16
_LARGE_BYTES = 1 << 20
"""A smaller buffer is not worth giving back."""
_KEEP_NANOSECONDS = 2_000_000_000
"""Several times what it takes to fault a gigabyte in again."""
_LARGEST_PAGE_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 1 << 21
_HUGE_STATE_BYTES = 8 * _HUGE_PAGE_BYTES
"""A model has many tensors of state, and a smaller one would waste too much of its last page."""
_LINUX = {
    "FINE_CLOCK": 1,
    "COARSE_CLOCK": 6,
    "MADV_DONTNEED": 4,
    "MADV_HUGEPAGE": 14,
    "MADV_NOHUGEPAGE": 15,
    "MADV_POPULATE_WRITE": 23,
    "MREMAP_MAYMOVE": 1,
    "PRIVATE_ANONYMOUS": 0x22,
    "READ_WRITE": 3,
}


def support_ir(cpu: Cpu, openmp: bool = False) -> str:
    parts = ("support", "slots", "growing", "stopping", "sites", cpu.architecture)
    text = "".join(files(__package__).joinpath(f"{part}.ll").read_text() for part in parts)
    module = Module(cpu)
    module.definitions.append(
        Template(text).substitute(
            {word.name: word.value for word in Context},
            **_LINUX,
            STOPPED=abi.STOPPED,
            WATCH_NANOSECONDS=_WATCH_NANOSECONDS,
            LAUNCHES_PER_POLL=_LAUNCHES_PER_POLL,
            LARGE_BYTES=_LARGE_BYTES,
            KEEP_NANOSECONDS=_KEEP_NANOSECONDS,
            PAGE_MASK=_LARGEST_PAGE_BYTES - 1,
            HUGE_PAGE_MASK=_HUGE_PAGE_BYTES - 1,
            HUGE_STATE_BYTES=_HUGE_STATE_BYTES,
            OPENMP=str(openmp).lower(),
            ALIGNMENT=ALIGNMENT,
            ALIGNMENT_MASK=ALIGNMENT - 1,
            MOST_BYTES=LIMIT,
            SPIN_NANOSECONDS=_SPIN_NANOSECONDS,
            TURN_NANOSECONDS=_TURN_NANOSECONDS,
            BRIEF_NANOSECONDS=_BRIEF_NANOSECONDS,
            SHARED_NANOSECONDS=_SHARED_NANOSECONDS,
            PIECES_PER_THREAD=PIECES_PER_THREAD,
        )
    )
    return module.text()
