"""Simulates many cores from tasks that are timed on one: `python -m benchmarks.cores [NAME ...]`.

It checks the replay against real runs on one and two threads, which take turns with the timing.
"""

import argparse
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

import tensorkiln as tk
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.replay import SimulatedMachine
from benchmarks.task_times import KernelTimes, TaskClock, pool_costs
from benchmarks.tuning import heading, row
from tensorkiln.from_onnx import compile_model
from tensorkiln.graph.ir import Node
from tensorkiln.pipeline import Compiled
from tensorkiln.runtime.model import Model

LEAST_SHARE, LEAST_BUSY = 0.02, 0.8
SETTLE_SECONDS = 0.005


@dataclass
class TimedBuild:
    kernels: list[KernelTimes]
    streamed: dict[str, int]
    """The bytes of weights that each kernel reads."""
    real: dict[int, float]
    """The seconds of the usual build in the same rounds, by its count of threads."""

    def seconds(self, machine: SimulatedMachine) -> float:
        return sum(machine.seconds(x, self.streamed[x.call.kernel]) for x in self.kernels)

    def idle_kernels(self, machine: SimulatedMachine) -> list[str]:
        """Describes the large kernels that leave many cores idle, bandwidth apart."""
        groups, total = defaultdict(list), sum(x.seconds for x in self.kernels)
        for kernel in self.kernels:
            groups[kernel.call.kernel].append(kernel)
        found = []
        for own in groups.values():
            first, work = own[0], sum(x.seconds for x in own)
            busy = work / machine.cores / sum(map(machine.compute_seconds, own))
            if work > LEAST_SHARE * total and busy < LEAST_BUSY:
                tasks = " + ".join(str(len(each)) for each in first.loops) or "no"
                found.append(
                    f"{first.call.algorithm} {first.call.results[0]}: {work / total:.0%} of the "
                    f"work, {tasks} tasks, {busy:.0%} busy"
                )
        return found


def streamed_bytes(compiled: Compiled) -> dict[str, int]:
    """Gives the bytes of each anchor kernel's constants, as its algorithm stores them."""

    def own(node: Node, algorithm: str) -> float:
        stored = sum(x.data.nbytes for x in node.inputs if x.data is not None)
        growth = {"winograd2": 16 / 9, "winograd4": 4}.get(algorithm.removesuffix("_int16"), 1)
        return stored * growth * (0.5 if algorithm.endswith("_int16") else 1)

    return {
        request.symbol: round(own(node, request.algorithm)) if request.problem.anchors else 0
        for node, request in compiled.launches
    }


def timed_build(
    compiled: Compiled, models: dict[int, Model], feeds: dict, rounds: int
) -> TimedBuild:
    clock, real = TaskClock(compiled.package), {threads: [] for threads in models}
    for _ in range(rounds):
        for threads, model in models.items():
            model.run(feeds)
            start = time.perf_counter()
            model.run(feeds)
            real[threads].append(time.perf_counter() - start)
        time.sleep(SETTLE_SECONDS)
        clock.model.run(feeds)
        clock.record(partial(clock.model.run, feeds))
    medians = {threads: float(np.median(times)) for threads, times in real.items()}
    return TimedBuild(clock.medians(), streamed_bytes(compiled), medians)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--cores", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--open-shapes", action="store_true")
    parser.add_argument("--bandwidth", type=float, default=100, metavar="GB/S")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(arguments)

    notes, costs = [], None
    counts = ", ".join(map(str, options.cores))
    print(f"Speed-ups over one core are simulated, with {options.bandwidth:g} GB/s for weights.")
    heading(
        "Model",
        "One core, ms",
        "Replay over real, 1 and 2 threads",
        f"Built for {counts} cores",
        f"Built here, run on {counts}",
    )
    for entry in entries_named(options.names, parser):
        feeds = entry.feeds()
        shapes = None if options.open_shapes else {name: x.shape for name, x in feeds.items()}

        def build(target: str, entry=entry, shapes=shapes) -> Compiled:
            return compile_model(entry.path(), tk.Target(target), shapes)

        compiled = build(options.target)
        costs = costs or pool_costs(compiled.package, feeds)
        machine = partial(
            SimulatedMachine, barrier=costs[0], claim=costs[1], bandwidth=options.bandwidth * 1e9
        )
        usual = {threads: Model(compiled.package, threads) for threads in (1, 2)}
        here, speed_ups = timed_build(compiled, usual, feeds, options.rounds), []
        for cores in options.cores:
            compiled = build(f"{options.target} -num-cores={cores}")
            timed = timed_build(compiled, {1: usual[1]}, feeds, options.rounds)
            speed_ups.append(timed.real[1] / timed.seconds(machine(cores)))
            notes += (
                f"{entry.title}, {cores} cores, {x}" for x in timed.idle_kernels(machine(cores))
            )
        row(
            entry.title,
            f"{here.real[1] * 1e3:.1f}",
            ", ".join(f"{here.seconds(machine(n)) / here.real[n]:.2f}" for n in (1, 2)),
            ", ".join(f"{each:.1f}" for each in speed_ups),
            ", ".join(
                f"{here.seconds(machine(1)) / here.seconds(machine(n)):.1f}" for n in options.cores
            ),
        )
    barrier, claim = (seconds * 1e6 for seconds in costs)
    print(f"\nA barrier of two threads takes {barrier:.2f} us, and a claim {claim:.2f} us.")
    print(f"\nKernels with over {LEAST_SHARE:.0%} of the work, and under {LEAST_BUSY:.0%} busy:")
    print("\n".join(f"- {note}" for note in notes) or "None.")


if __name__ == "__main__":
    sys.exit(main())
