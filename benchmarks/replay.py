"""Replays timed tasks on more cores than this machine has, as the thread pool would deal them."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from benchmarks.task_times import KernelTimes
from tensorkiln.codegen.llvm.support import PIECES_PER_THREAD


@dataclass(frozen=True)
class SimulatedMachine:
    cores: int
    barrier: float
    """The seconds to start and finish a loop on two threads. Each doubling adds as much again."""
    claim: float
    """The seconds to take some tasks from a range."""
    bandwidth: float
    """The bytes a second that all the cores together can read of the weights."""

    def loop_seconds(self, tasks: np.ndarray) -> float:
        """Gives each thread its own range, and then has it take from the others' in turn."""
        count, threads = len(tasks), min(self.cores, len(tasks))
        if threads == 1:
            return float(tasks.sum())
        chunk = max(count // (threads * PIECES_PER_THREAD), 1)
        firsts = [count * thread // threads for thread in range(threads)]
        stops, before = [*firsts[1:], count], [0.0, *tasks.cumsum().tolist()]
        free, end = [(0.0, thread, 0) for thread in range(threads)], 0.0
        while free:
            now, thread, moves = heapq.heappop(free)
            owner = (thread + moves) % threads
            if (first := firsts[owner]) < stops[owner]:
                firsts[owner] = stop = min(first + chunk, stops[owner])
                now += self.claim + before[stop] - before[first]
                heapq.heappush(free, (now, thread, moves))
            elif moves + 1 < threads:
                heapq.heappush(free, (now, thread, moves + 1))
            end = max(end, now)
        return end + self.barrier * math.log2(threads)

    def compute_seconds(self, kernel: KernelTimes) -> float:
        return kernel.serial + sum(map(self.loop_seconds, kernel.loops))

    def seconds(self, kernel: KernelTimes, streamed_bytes: int) -> float:
        return max(self.compute_seconds(kernel), streamed_bytes / self.bandwidth)
