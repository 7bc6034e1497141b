"""Declares the loop kinds and scopes that GPUs add to the schedule's vocabulary."""

from tensorkiln.ir.loops import LoopKind, Scope
from tensorkiln.schedule import Vocabulary

BLOCK = LoopKind("block", concurrent=True, isolated=True)
"""Any number of them may nest, and together they are the grid."""
THREAD_X = LoopKind("thread.x", concurrent=True, cooperative=True)
THREAD_Y = LoopKind("thread.y", concurrent=True, cooperative=True)
THREADS = THREAD_X, THREAD_Y
"""A block is as large as its longest loop of each kind. Neighbours along x share a warp."""

SHARED = Scope("shared", max_bytes=1 << 20)
"""The memory of one block of a GPU's threads."""
SPREAD = Scope("spread", max_bytes=1 << 20)
"""The registers of a block's threads. Each element must be touched by one thread alone."""

VOCABULARY = Vocabulary([BLOCK, *THREADS], [SHARED, SPREAD])
