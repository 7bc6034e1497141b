"""Defines what the runtime needs of a VTA. The simulator is one, and an FPGA could be another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.runtime.devices.vta.hardware import Vta

COUNTERS = (
    "inp_load_nbytes",
    "wgt_load_nbytes",
    "acc_load_nbytes",
    "uop_load_nbytes",
    "out_store_nbytes",
    "gemm_counter",
    "alu_counter",
    "reset_counter",
)
"""All but the last are VTA's own."""


class Span(NamedTuple):
    """Records the cycles for which one instruction kept its module busy."""

    module: int
    start: float
    end: float
    name: str


@dataclass
class Activity:
    """Records what a board did in one run, as far as the board can count it."""

    cycles: int = 0
    counters: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    timeline: list[Span] = field(default_factory=list)


class Board(ABC):
    """Gives access to a VTA's memory, and runs instructions on it.

    Addresses are physical, and count bytes. Every fault is a `DeviceError`.
    """

    name: str
    hardware: Vta

    @abstractmethod
    def allocate(self, size: int) -> int | None:
        """Allocates adjacent bytes from a multiple of `hardware.alignment`.

        It returns None if there are too few.
        """

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def run(self, address: int, count: int) -> Activity:
        """Runs so many instructions from there, and returns once the last, a FINISH, has."""
