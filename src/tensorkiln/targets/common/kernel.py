"""Holds what an emitter makes of one kernel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeAlias

import msgspec

from tensorkiln.ir.expr import Fail

IndexJson: TypeAlias = int | list[Any]
"""A size that is fixed, or that `index_to_json` has written in terms of the kernel's symbols."""


class KernelLaunch(NamedTuple):
    """Describes a launch, in which a device runs the function `name` once for each block."""

    name: str
    blocks: IndexJson = 1
    threads: tuple[int, ...] = (1, 1)
    shared_bytes: int = 0


class KernelCheck(NamedTuple):
    """Names the step of the workload that a failed check blames, with a message like a `Fail`'s."""

    step: int
    message: Sequence[str | int]


class KernelOperand(NamedTuple):
    """Names a tensor of the algorithm's expression that a kernel reads, and its layout."""

    name: str
    layout: str


@dataclass(frozen=True)
class Kernel:
    """Holds object code, and what the host program needs in order to call it."""

    code: bytes
    listings: dict[str, str] = field(default_factory=dict)
    shared_bytes: IndexJson = 0
    thread_bytes: IndexJson = 0
    """Its workspace has the shared bytes once, and these for each thread."""
    checks: Sequence[KernelCheck] = ()
    launches: Sequence[KernelLaunch] = ()
    operands: Sequence[KernelOperand] = ()

    def to_bytes(self) -> bytes:
        return json.dumps({**asdict(self), "code": None}).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> Kernel:
        header, _, code = data.partition(b"\n")
        return msgspec.convert({**json.loads(header), "code": code}, cls)


def checks_of(failures: Sequence[Fail]) -> list[KernelCheck]:
    return [KernelCheck(failure.origin, failure.message) for failure in failures]
