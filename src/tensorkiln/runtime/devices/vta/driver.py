"""Makes a `Board` a device of the runtime."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tensorkiln.runtime.devices.driver import DeviceKind, SimulatedDriver, Stopwatch
from tensorkiln.runtime.devices.vta.board import Activity, Board
from tensorkiln.runtime.devices.vta.hardware import CYCLE_NANOSECONDS, DRAM_BYTES_PER_CYCLE, Vta
from tensorkiln.runtime.devices.vta.isa import VtaModule
from tensorkiln.runtime.devices.vta.program import Program
from tensorkiln.runtime.devices.vta.simulator import Simulator
from tensorkiln.runtime.manifest import DeviceEntry, DeviceProgram


@dataclass
class LoadedProgram:
    program: Program
    stream: int
    micro_ops: int
    """Their addresses."""
    activity: Activity | None = None
    """Of its latest timed run."""


class BoardDriver(SimulatedDriver):
    max_threads, shared_bytes, cycle_nanoseconds = 1, 0, CYCLE_NANOSECONDS

    def __init__(self, board: Board) -> None:
        self.board, self.name = board, board.name
        self._lock = threading.RLock()
        """Reentrant, as collecting a model frees its memory at any moment."""

    @contextmanager
    def load(
        self, target: Mapping[str, Any], programs: Sequence[DeviceProgram], code: Sequence[bytes]
    ) -> Iterator[Mapping[str, Any]]:
        with ExitStack() as held:

            def place(data: bytes) -> int:
                address = self.allocate(len(data))
                held.callback(self.free, address)
                with self._lock:
                    self.board.write(address, data)
                return address

            yield {
                described.entries[0].name: LoadedProgram(
                    x, place(x.instructions), place(x.micro_ops)
                )
                for described, x in zip(programs, map(Program.from_bytes, code), strict=True)
            }

    def allocate(self, size: int, starts: Sequence[int] = ()) -> int:
        with self._lock:
            address = self.board.allocate(max(size, 1))
        if address is None:
            raise self.out_of_memory(size)
        return address

    def free(self, address: int) -> None:
        with self._lock:
            self.board.free(address)

    def upload(self, destination: int, source: int, size: int) -> None:
        with self._lock:
            self.board.write(destination, ctypes.string_at(source, size))

    def download(self, destination: int, source: int, size: int) -> None:
        with self._lock:
            ctypes.memmove(destination, self.board.read(source, size), size)

    def copy(self, destination: int, source: int, size: int) -> None:
        with self._lock:
            self.board.write(destination, self.board.read(source, size))

    def launch(
        self,
        grids: Sequence[tuple[Any, DeviceEntry, int]],
        pointers: Sequence[int],
        words: Sequence[int],
        timed: bool,
    ) -> Stopwatch | None:
        ((loaded, _, _),), (_status, _workspace, *tensors) = grids, pointers
        stream = loaded.program.relocated([loaded.micro_ops, *tensors], self.board.hardware)
        with self._lock:
            self.board.write(loaded.stream, stream)
            activity = self.board.run(loaded.stream, len(loaded.program.bases))
        if not timed:
            return None
        loaded.activity = activity
        return lambda: activity.cycles * CYCLE_NANOSECONDS

    def finish(self) -> None:
        """Does nothing, as nothing is ever queued."""

    def cycles_of(self, function: Any, traffic_bytes: int) -> dict[str, Any]:
        activity: Activity = function.activity
        counters = activity.counters
        computing = sum(count for name, count in counters.items() if name.endswith("_counter"))
        return {
            "cycles": activity.cycles,
            "bound": max(computing, -(-traffic_bytes // DRAM_BYTES_PER_CYCLE)),
            "utilisation": counters["gemm_counter"] / activity.cycles,
            "dram_bytes": sum(n for name, n in counters.items() if name.endswith("_nbytes")),
            "counters": counters,
            "timeline": {
                module.name.lower(): [list(x[1:]) for x in activity.timeline if x.module == module]
                for module in VtaModule
            },
        }


DEVICE = DeviceKind(
    lambda hardware: BoardDriver(Simulator(hardware)),
    lambda target: (Vta.of(target),),
    is_simulated=True,
)
