"""Holds what an emitter makes of one kernel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorkiln.ir.expr import Fail


@dataclass(frozen=True)
class Kernel:
    """Object code, and what the host program needs in order to call it."""

    code: bytes
    listings: dict[str, str] = field(default_factory=dict)
    shared_bytes: Any = 0
    thread_bytes: Any = 0
    """Its workspace, as indices in JSON."""
    checks: list[list[Any]] = field(default_factory=list)
    """The step to blame, and the message, for each check that can fail."""
    launches: list[list[Any]] = field(default_factory=list)
    """On a device, each function's name, threads and shared bytes, and its blocks in JSON."""
    operands: list[list[str]] = field(default_factory=list)
    """The name, in the algorithm's expression, and the layout of each buffer that it reads."""

    def to_bytes(self) -> bytes:
        return json.dumps({**asdict(self), "code": None}).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> Kernel:
        header, _, code = data.partition(b"\n")
        return cls(**{**json.loads(header), "code": code})


def checks_of(failures: Sequence[Fail]) -> list[list[Any]]:
    return [[failure.origin, list(failure.message)] for failure in failures]
