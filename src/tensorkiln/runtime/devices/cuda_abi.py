"""Defines what `cuda_support.ll` and the runtime share. It is part of the package format."""

from enum import IntEnum

from tensorkiln.runtime import abi

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
"""The driver and DLPack give these two numbers the same meanings."""

RUNS_IN_FLIGHT = 64
"""A run that would make more than so many unfinished first waits for the oldest."""
UNCAPTURABLE = -1


class Queue(IntEnum):
    """Names the positions of the 64-bit words that precede a context, counted from its start."""

    STREAM = abi.STREAM
    GRAPH = -2
    """Null, or the address of a `CapturedGraph` for the call's tensors."""
    WAITS = -3
    """Whether the call waits for the device even if no check can have failed."""
    FENCES = -4
    """Whether the call's work follows all that any stream of the CUDA context has queued."""

    CUDA_CONTEXT = -5
    PROGRAMS = -6
    """The address of a table with the address of a `ProgramRecord` for each program."""
    STATUS = -7
    """The device's address of the words in which kernels report the first check that fails."""
    OWN_STREAM = -8
    """A stream that does not block. Captures use it, as the caller's may be the legacy one."""
    RUN_EVENTS = -9
    """The address of `RUNS_IN_FLIGHT` events. Each run records the next of them at its end."""
    MARKER = -10
    PACER = -11
    TIMER_START = -12
    TIMER_END = -13
    """Four more events, of which the last two keep time."""

    STARTED = -14
    FINISHED = -15
    """How many runs have been queued, and how many of those are known to have ended."""
    DEVICE_LAUNCHES = -16
    ERROR = -17
    """After `abi.DEVICE_FAILED`, the first `CUresult` that was no success, or a `QueueFault`."""
    CAPTURE_ERROR = -18
    """The same for the latest graph that became `UNCAPTURABLE`."""

    LAST_STREAM = -19
    IS_SETTLED = -20
    """Whether the last run has left the status words clear."""
    MAY_FAIL = -21
    CAPTURING_FOR = -22
    """During a capture, the call's own stream."""
    UNPACED = -23
    LAUNCHES_BEFORE = -24


QUEUE_WORDS = -min(Queue)


class QueueFault(IntEnum):
    """Names the errors that the driver does not report itself."""

    NO_MEMORY = -1
    """The first of the context's details is the size."""
    TOO_MANY_BLOCKS = -2
    """The first of the context's details is the position among `Manifest.calls`."""
    CALLER_CAPTURES = -3


class CapturedGraph(IntEnum):
    """Names the positions of the 64-bit words of a graph. They are zeros until it is captured."""

    EXECUTABLE = 0
    """A `CUgraphExec`, which the runtime destroys, or `UNCAPTURABLE`."""
    CALLS = 1
    HAS_CHECKS = 2


class ProgramRecord(IntEnum):
    """Names the positions of the 64-bit words that describe a loaded `DeviceProgram`."""

    ENTRY_COUNT = 0
    POINTER_COUNT = 1
    WORD_COUNT = 2
    CAN_FAIL = 3
    ENTRIES = 4
    """Each is a `CUfunction`, its threads along x and y, and its dynamic shared bytes."""
