"""Tests Tensorkiln on an NVIDIA GPU, and races PyTorch there, offline: `bash .ci/gpu FOLDER`.

This Python needs our dependencies, the `cuda` extra, cuDNN, cuBLAS, onnxruntime, pytest and
pytest-xdist. It also needs torch for CUDA, transformers and onnxscript, unless
TENSORKILN_EXPORT_PYTHON names one that has them. compute-sanitizer must be on the path.

Tests, exports and compilers first share the cores. Then each contestant is timed alone.
FOLDER/results.md is rewritten after every step, and the logs beside it grow as steps end.
"""

import argparse
import importlib.util
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import gpu_report
from benchmarks.gpu_cases import BATCHES, MODELS, TOLERANCES, Case
from benchmarks.gpu_steps import GRACE_SECONDS, Runner, Step

ROOT = Path(__file__).parents[1]
PARTS = ("tests", "sanitizer", *gpu_report.OURS, "eager", "compile")
TIMING_SHARE = 0.28
"""Of the time allowed, this is kept for the turns, however long the preparations take."""
TURN_SECONDS, LOADING_SECONDS = 15, 30
ENVIRONMENT = {
    **dict.fromkeys(["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"], "1"),
    **dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "PYTHONUNBUFFERED"], "1"),
    "TENSORKILN_PACKAGE_CACHE_MIB": "0",
}


def module(name, *arguments):
    return [sys.executable, "-m", name, *arguments]


def torch_side(*arguments):
    python = os.environ.get("TENSORKILN_EXPORT_PYTHON", sys.executable)
    return [python, ROOT / "benchmarks/gpu_torch.py", *arguments]


def test_steps(options):
    def suite(name, seconds, share, *arguments, chosen="cuda"):
        cores = max(1, round(options.cores * share))
        command = module("pytest", "--target", "cuda", "--conformance", "-k", chosen, *arguments)
        # With a worker, even if only one, a test that breaks the context takes no other with it.
        command += [f"-n{cores}", "-v", "--tb=short", "-rfEs", "-pno:cacheprovider"]
        command += ["--gpu-sample", options.sample]
        return Step(name, command, seconds, cores, is_pinned=True, log="tests.log")

    on_hardware = "(cuda and not stand_in) or hardware"
    steps = [
        suite("runtime and schedules", 240, 1 / 8, "tests/gpu", chosen=on_hardware),
        suite("node cases", 330, 1 / 4, "tests/conformance/test_node_cases.py"),
        suite("operators", 330, 1 / 8, "tests/operators", "tests/control"),
        suite("random graphs", 150, 1 / 16, "tests/fuzz", "--seeds", "0:12"),
    ]
    if "libraries" in options.parts:
        running = "tests/offload/nvidia/test_running.py"
        steps.append(suite("cuDNN and cuBLAS", 240, 1 / 16, running, chosen=""))
    if importlib.util.find_spec("torch") and not options.rehearse:
        exchange = module("benchmarks.gpu_checks", "torch")
        steps.append(Step("tensors of torch", exchange, 60, log="tests.log"))
    return steps


def sanitizer_steps(options):
    layers = module("benchmarks.gpu_checks", "layers")
    if options.rehearse:  # The stand-in makes these checks itself.
        return [Step("layers for compute-sanitizer", layers, 120, log="sanitizer.log")]
    # Through `env`, a missing tool fails only its own steps.
    flags = ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]
    flags += ["--target-processes", "application-only"]
    return [
        Step(
            tool,
            ["env", "compute-sanitizer", "--tool", tool, *flags, *layers],
            120,
            log="sanitizer.log",
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]


class Race:
    """The steps that prepare each contestant, and those that then wait for a turn."""

    def __init__(self, cases, parts):
        names = [name for name in gpu_report.OURS if name in parts]
        exports = {
            case.exported: Step(f"export {case.exported}", torch_side("export", case.exported), 150)
            for case in cases
            if names
        }
        compiles = {
            (name, case): self._ours("compile", case, name, 200, exports[case.exported])
            for name in names
            for case in cases
        }
        self.loading = {case.model: [] for case in cases}
        self.rivals = {case.model: [] for case in cases}
        for (name, case), compiled in compiles.items():
            self.loading[case.model].append(
                self._ours("time", case, name, LOADING_SECONDS, compiled)
            )
        for model, rivals in self.rivals.items():
            own_cases = [case for case in cases if case.model == model]
            if "eager" in parts:
                rivals.append(Step(f"eager {model}", torch_side("eager", *own_cases), 150))
            if "compile" in parts:
                rivals += [
                    Step(f"torch.compile {x}", torch_side("compile", x), 240) for x in own_cases
                ]
        # Right answers matter most, and the libraries least.
        self.preparations = [
            *exports.values(),
            *(step for (name, _), step in compiles.items() if name == "own"),
            *itertools.chain(*self.rivals.values()),
            *(step for (name, _), step in compiles.items() if name != "own"),
        ]

    @staticmethod
    def _ours(action, case, name, seconds, after):
        command = module("benchmarks.gpu_tensorkiln", action, case, name)
        return Step(
            f"{action} {name} {case}", command, seconds, after=after, is_pinned=action == "compile"
        )

    def time(self, runner, turn_seconds, deadline):
        """Ours are loaded a model at a time, since the GPU could not hold them all."""
        for model, ours in self.loading.items():
            runner.run(ours, deadline)
            for step in ours + self.rivals[model]:
                runner.give_turn(step, turn_seconds, deadline)


def describe_machine(options):
    if options.rehearse:
        return "A rehearsal on the stand-in, with small models: its times mean nothing"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpu = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return f"{(gpu or 'An unknown GPU').splitlines()[0]}, with {options.cores} cores"


def rehearsal_environment(options):
    # Imported here, so that on a GPU a missing package fails only the steps that need it.
    from tensorkiln.runtime.shared_libraries import SEARCH_PATH
    from tests.offload.nvidia import stand_in_libraries
    from tests.support import cuda_stand_in

    if "libraries" in options.parts:
        stand_in_libraries.build()
    libraries = {SEARCH_PATH: str(stand_in_libraries.FOLDER), "GPU_RACE_REHEARSAL": "1"}
    return cuda_stand_in.environment() | libraries


def main(options, scratch):
    start, folder = time.monotonic(), options.folder
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / "results.jsonl"
    for name in (results.name, "race.log", "tests.log", "sanitizer.log"):
        (folder / name).write_text("")
    environment = os.environ | ENVIRONMENT
    environment |= {"GPU_RACE_SCRATCH": str(scratch), "GPU_RACE_RESULTS": str(results)}
    environment |= {"TENSORKILN_CACHE_DIR": str(scratch / "kernels")}
    if options.rehearse:
        environment |= rehearsal_environment(options)

    cases = [
        Case(*x) for x in itertools.product(options.models, options.batches, options.precisions)
    ]
    if set(options.parts).isdisjoint(gpu_report.CONTESTANTS):
        cases = []
    race, description = Race(cases, options.parts), describe_machine(options)
    first = test_steps(options) if "tests" in options.parts else []
    first += sanitizer_steps(options) if "sanitizer" in options.parts else []
    first += race.preparations
    steps = [*first, *itertools.chain(*race.loading.values())]

    def write_page():
        text = gpu_report.page(description, cases, steps, gpu_report.read_results(results))
        (folder / "results.md").write_text(text)
        return text

    def on_change(step):
        print(f"{time.monotonic() - start:4.0f} s  {step.name}: {step.outcome}", flush=True)
        write_page()

    runner = Runner(folder, scratch, environment, options.cores, on_change)
    try:
        runner.run(first, start + options.seconds * (1 - TIMING_SHARE))
        turn_seconds = TURN_SECONDS * (4 if options.rehearse else 1)
        race.time(runner, turn_seconds, start + options.seconds - GRACE_SECONDS)
    finally:
        runner.stop_all()
        print(write_page())
    is_wrong = gpu_report.wrong_answers(gpu_report.read_results(results))
    return int(bool(is_wrong) or any(step.outcome != "passed" for step in steps))


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("folder", type=lambda text: Path(text).resolve(), help="where the results go")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--batches", nargs="+", type=int, default=BATCHES)
    add("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    add("--seconds", type=float, default=560, help="the time allowed for it all (default: 560)")
    add("--sample", type=int, default=1, metavar="N", help="run one test in N")
    add("--cores", type=int, choices=range(1, cores + 1), default=cores, metavar="N")
    add("--rehearse", action="store_true", help="use the stand-in, small models and torch's CPU")
    return parser.parse_args()


if __name__ == "__main__":
    chosen = parse_options()
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(chosen, Path(temporary)))
