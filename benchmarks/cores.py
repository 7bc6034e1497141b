"""Simulates many cores from tasks that are timed on one: `python -m benchmarks.cores [NAME ...]`.

It checks the replay against real runs on one and two threads, which take turns with the timing.
"""

import argparse
import itertools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

import tensorkiln as tk
from benchmarks.decoder_files import REPOSITORIES, genai_folder
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.replay import SimulatedMachine
from benchmarks.task_times import KernelTimes, TaskClock, pool_costs
from benchmarks.tuning import heading, row
from tensorkiln.from_onnx import compile_model
from tensorkiln.frontend.loading import load_model
from tensorkiln.generation.compiling import compile_decoder
from tensorkiln.generation.config import read_config
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.graph.ir import Node
from tensorkiln.pipeline import Compiled
from tensorkiln.runtime.model import Model

LEAST_SHARE, LEAST_BUSY = 0.02, 0.8
SETTLE_SECONDS = 0.005
PROMPT_TOKENS = 257


@dataclass
class TimedBuild:
    alone: list[KernelTimes]
    kernels: list[KernelTimes]
    """The same beside another run, since cores slow each other through the clock and the caches."""
    streamed: dict[str, int]
    """The bytes of weights that each kernel reads."""
    real: dict[int, float]
    """The seconds of the usual build in the same rounds, by its count of threads."""

    def seconds(self, machine: SimulatedMachine) -> float:
        kernels = self.alone if machine.cores == 1 else self.kernels
        return sum(machine.seconds(x, self.streamed[x.call.kernel]) for x in kernels)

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


@dataclass
class Simulated:
    """Says how to build one model for a target, and what one timed step of it is."""

    title: str
    build: Callable[[str], Compiled]
    stepper: Callable[[Model], Callable[[], object]]


def inference(entry, open_shapes: bool) -> Simulated:
    feeds = entry.feeds()
    shapes = None if open_shapes else {name: x.shape for name, x in feeds.items()}
    return Simulated(
        entry.title,
        lambda target: compile_model(entry.path(), tk.Target(target), shapes),
        lambda model: partial(model.run, feeds),
    )


def decoding(size: str) -> Simulated:
    """Steps by one token. A few rounds stay within one block of keys, so they have equal tasks."""
    folder = genai_folder(size)
    config = read_config(DecoderFiles(folder).configs)

    def build(target: str) -> Compiled:
        loaded = load_model(folder / "model.onnx")
        return compile_decoder(loaded, config, tk.Target(target), None, None)

    def stepper(model: Model) -> Callable[[], object]:
        stream, lengths = model.stream(), itertools.count(PROMPT_TOKENS + 1)

        def step(new: int, total: int) -> object:
            ids, mask = (np.ones((1, n), np.int64) for n in (new, total))
            return stream.run({"input_ids": ids, "attention_mask": mask})

        step(PROMPT_TOKENS, PROMPT_TOKENS)
        return lambda: step(1, next(lengths))

    return Simulated(f"SmolLM2-{size.upper()}, decoding", build, stepper)


@contextmanager
def beside(step: Callable[[], object]) -> Iterator[None]:
    """Keeps another core busy with this step. A native run lets go of the interpreter's lock."""
    is_done = threading.Event()

    def repeat() -> None:
        while not is_done.is_set():
            step()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            is_done.set()
        running.result()


def timed_build(
    simulated: Simulated, compiled: Compiled, models: dict[int, Model], rounds: int
) -> TimedBuild:
    alone, shared = TaskClock(compiled.package), TaskClock(compiled.package)
    real = {threads: [] for threads in models}
    steps = {threads: simulated.stepper(model) for threads, model in models.items()}
    logged = {clock: simulated.stepper(clock.model) for clock in (alone, shared)}
    neighbour = simulated.stepper(Model(compiled.package, 1))
    for _ in range(rounds):
        for threads, step in steps.items():
            step()
            start = time.perf_counter()
            step()
            real[threads].append(time.perf_counter() - start)
        time.sleep(SETTLE_SECONDS)
        for clock, company in ((alone, nullcontext()), (shared, beside(neighbour))):
            with company:
                logged[clock]()
                clock.record(logged[clock])
    medians = {threads: float(np.median(times)) for threads, times in real.items()}
    return TimedBuild(alone.medians(), shared.medians(), streamed_bytes(compiled), medians)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--cores", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--open-shapes", action="store_true")
    parser.add_argument("--bandwidth", type=float, default=100, metavar="GB/S")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--decoder", choices=REPOSITORIES, help="a size of 4-bit SmolLM2")
    options = parser.parse_args(arguments)
    entries = entries_named(options.names, parser) if options.names or not options.decoder else []
    models = [inference(entry, options.open_shapes) for entry in entries]
    models += [decoding(options.decoder)] if options.decoder else []

    notes, costs = [], pool_costs()
    machine = partial(
        SimulatedMachine, barrier=costs[0], claim=costs[1], bandwidth=options.bandwidth * 1e9
    )
    counts = ", ".join(map(str, options.cores))
    print(f"Speed-ups over one core are simulated, with {options.bandwidth:g} GB/s for weights.")
    heading(
        "Model",
        "One core, ms",
        "Replay over real, 1 and 2 threads",
        f"Built for {counts} cores",
        f"Built here, run on {counts}",
    )
    for entry in models:
        compiled = entry.build(options.target)
        usual = {threads: Model(compiled.package, threads) for threads in (1, 2)}
        here, speed_ups = timed_build(entry, compiled, usual, options.rounds), []
        for cores in options.cores:
            compiled = entry.build(f"{options.target} -num-cores={cores}")
            timed = timed_build(entry, compiled, {1: usual[1]}, options.rounds)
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
