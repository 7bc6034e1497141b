"""Defines what a back end gives, and what it is shown.

All of it is public, and holds no internal type.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.base.target import Target
from tensorkiln.graph.pattern import Pattern
from tensorkiln.runtime.manifest import SharedLibrary


@dataclass(frozen=True)
class Tensor:
    """Describes a value of the graph. It is equal in every match of a region that touches it."""

    number: int
    dtype: str = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    """Logical, whatever the layout: an image is (batch, channel, ...)."""
    is_constant: bool = field(compare=False)
    scalar: float | int | None = field(compare=False)
    """The value of a constant of one element. Larger ones are first seen by `Code.prepare`, because
    layers that differ only in their weights share their code."""
    operator: str | None = field(compare=False)
    """What computes it, if that is part of the match."""
    attributes: Mapping[str, Any] = field(compare=False)
    operands: tuple[Tensor, ...] = field(compare=False)


@dataclass(frozen=True)
class Match:
    """Holds an expression that fits a pattern. Only its result is read from outside it."""

    pattern: str
    result: Tensor
    named: Mapping[str, Tensor]
    """By the pattern's names. Those of an alternative that was not taken are absent."""


@dataclass(frozen=True)
class Region:
    """Holds accepted matches that run as one kernel."""

    symbol: str
    """A prefix for global names that no other region uses."""
    matches: tuple[Match, ...]
    """In an order in which they can run."""
    inputs: tuple[Tensor, ...]
    """What they read from outside, constants included, but for those that have a `scalar`."""
    outputs: tuple[Tensor, ...]
    layouts: Mapping[Tensor, str]
    """Of each input and output: one that `Backend.layouts` gave for the first match to touch it."""


@dataclass(frozen=True)
class Code:
    """Names the C functions that run a region, defined in `llvm_ir` or in a shared library::

        int64_t prepare(void **state, const void *description, void **tensors, int64_t threads);
        int64_t run(void *state, void **tensors, int64_t threads);
        void release(void *state);

    `tensors` has the address of each of the region's inputs, and then of each output. Those of
    constants never change. `prepare` is called before the first `run` at each place in a loaded
    model, and `release` if it has set `*state`, even if it then failed. Without `prepare`, the
    state is the description. No two calls use one state at once. A status other than 0 fails the
    inference.

    On a device, the addresses are the device's, and two more follow them: the workspace and the
    stream. `run` may be captured in a graph, so it only enqueues work on that stream.
    """

    run: str
    prepare: str | None = None
    release: str | None = None
    description: bytes = b""
    """Any data. It is stored in the code, aligned to 8 bytes and followed by a zero byte."""
    llvm_ir: str = ""
    """Definitions in LLVM's text form: `internal`, or with names that start with the symbol."""
    errors: Mapping[int, str] = field(default_factory=dict)
    """What to tell the user that a status means."""
    workspace_bytes: int = 0
    """On a device, the size of the workspace, which is aligned to 256 bytes. It keeps nothing from
    one call to the next."""


class Backend(ABC):
    """Adapts a library that `-libs` can name. It is constructed once for each target in a process.

    The constructor raises `TensorkilnError`, saying what to install, if it cannot serve the target.
    """

    patterns: Mapping[str, Pattern]
    """By name. At each node the largest accepted match wins, and among equals the earliest."""
    merges: bool = True
    """Whether a region may hold several matches."""
    device: str | None = None
    """The kind of target whose device it runs on, which can only be `cuda`. None is a CPU."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def decline(self, match: Match) -> str | None:
        """Returns the reason why it cannot run this match, or None to accept it."""

    @abstractmethod
    def generate(self, region: Region) -> Code: ...

    def layouts(self, match: Match, tensor: Tensor) -> Sequence[str]:
        """Lists the layouts in which an accepted match can read or write a tensor, best first.

        A constant is always stored in the first. The default is row-major, as in `0,1,2,3`.
        """
        return [",".join(map(str, range(len(tensor.shape))))]

    def shared_libraries(self) -> Sequence[SharedLibrary]:
        """Lists the libraries that its code needs at run time, each after those it depends on."""
        return ()
