"""One engine in a process of its own: `python -m benchmarks.engine NAME MODEL FEEDS THREADS`.

It answers each line of its input with a line of JSON. It imports only what the engine needs, as
its memory is measured.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

_TURN_SECONDS, _LEAST_RUNS = 0.5, 3
_SETTLE_SECONDS = 0.15
"""Thread pools spin after a call, and must have stopped before the next engine's turn."""


def tensorkiln(path, threads, shapes):
    import tensorkiln as tk

    return tk.load(path, threads).run


def onnxruntime(path, threads, shapes, optimised=True):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path, threads, shapes):
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


def serve(name, path, feeds_path, threads):
    feeds = dict(np.load(feeds_path))
    engine = {each.__name__: each for each in (tensorkiln, onnxruntime, openvino)}[name]
    run = engine(path, int(threads), {name: array.shape for name, array in feeds.items()})
    np.save(first_output := f"{feeds_path}.{name}.npy", run(feeds)[0])
    for _ in sys.stdin:
        run(feeds)
        times, deadline = [], time.perf_counter() + _TURN_SECONDS
        while len(times) < _LEAST_RUNS or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(feeds)
            times.append(time.perf_counter() - start)
        time.sleep(_SETTLE_SECONDS)
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        answer = {"ms": 1e3 * np.median(times), "mib": int(peak) / 1024, "output": first_output}
        print(json.dumps(answer), flush=True)


def take_turns(contestants, rounds):
    """`contestants` gives `serve`'s arguments by label. Returns each one's answers, or None."""
    processes, answers = {}, {}

    def turn(label):
        try:
            print(file=processes[label].stdin, flush=True)
        except BrokenPipeError:
            return None
        return json.loads(processes[label].stdout.readline() or "null")

    for label, arguments in contestants.items():
        command = [sys.executable, "-m", "benchmarks.engine", *map(str, arguments)]
        processes[label] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        answers[label] = [] if turn(label) else None  # The first turn only warms up.
    for _ in range(rounds):
        for label in (label for label in processes if answers[label] is not None):
            answers[label].append(turn(label))
    for process in processes.values():
        process.communicate()
    return answers


if __name__ == "__main__":
    serve(*sys.argv[1:])
