"""Declares the loop kinds, scopes and instructions that GPUs add to the schedule's vocabulary."""

from dataclasses import dataclass

from tensorkiln.ir.loops import LoopKind, Scope
from tensorkiln.schedule import Vocabulary
from tensorkiln.targets.gpu.instructions import LOADS, PRODUCTS

BLOCK = LoopKind("block", concurrent=True, isolated=True)
"""Any number of them may nest, and together they are the grid."""
THREAD_X = LoopKind("thread.x", concurrent=True, cooperative=True)
THREAD_Y = LoopKind("thread.y", concurrent=True, cooperative=True)
THREADS = THREAD_X, THREAD_Y
"""A block is as large as its longest loop of each kind. Neighbours along x share a warp."""

WARP = LoopKind("warp", concurrent=True, cooperative=True, holds_threads=True)
"""It runs along y. The stages in it give `thread.x` to the lanes, and meet only in registers."""
SHUFFLED = LoopKind("shuffled", bounded=True, innermost=True)
"""Neighbouring lanes each take one term of a reduction, and all of them get its result."""


@dataclass(frozen=True, kw_only=True)
class Pipelined(LoopKind):
    """Fills the shared buffers of an iteration while earlier iterations still use theirs."""

    stages: int
    """How many copies of each buffer there are."""


PIPELINES = {n: Pipelined(f"pipelined.{n}", sequential=True, stages=n) for n in (2, 3, 4)}

SHARED = Scope("shared", max_bytes=1 << 20)
"""The memory of one block of a GPU's threads."""
SPREAD = Scope("spread", max_bytes=1 << 20, is_by_thread=True)
"""The registers of a block's threads. A thread may touch only the elements that it computed."""

_KINDS, _SCOPES = [BLOCK, *THREADS, *PIPELINES.values()], [SHARED, SPREAD]
VOCABULARY = Vocabulary(_KINDS, _SCOPES)
CUDA_VOCABULARY = Vocabulary(
    [*_KINDS, WARP, SHUFFLED], _SCOPES, [*PRODUCTS.values(), *LOADS.values()]
)
