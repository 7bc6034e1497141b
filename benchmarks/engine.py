"""One engine in a process of its own, which `benchmarks.turns` starts.

It saves its outputs, and then times a turn for each line of its input, which gives the seconds.
Each answer is a line of JSON. It imports only what the engine needs, as its memory is measured.
"""

import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

_LEAST_RUNS = 3
_SETTLE_SECONDS = 0.15
"""Thread pools spin after a call, and must have stopped before the next engine's turn."""


def onnxruntime_session(path, threads, sizes=None, optimised=True):
    """`sizes` gives the model's named dimensions their values."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def tensorkiln(path, threads):
    import tensorkiln as tk

    return tk.load(path, threads).run, {"source": str(Path(tk.__file__).parents[1])}


def onnxruntime(path, threads, sizes=None):
    session = onnxruntime_session(path, threads, sizes)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    return partial(session.run, None), {"shapes": shapes}


def openvino(path, threads, shapes, precision=None):
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape(shapes)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    compiled = core.compile_model(model, "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:
        # It leaves a core's second hardware thread idle, where the other engines would use it.
        compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    infer = partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda feeds: infer(feeds).to_tuple(), {
        "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
        "threads": compiled.get_property("INFERENCE_NUM_THREADS"),
        "shapes": {each.any_name: list(each.shape) for each in compiled.inputs},
    }


def application(path, threads, name, **settings):
    """A program that calls whatever `import onnxruntime` gives it."""
    from benchmarks.switch_applications import start

    return start(name, path, threads, **settings)


def pytorch(name, threads, backend=None, options=None):
    from benchmarks.torch_engine import runner

    return runner(name, threads, backend, options), {}


ENGINES = {
    each.__name__: each for each in (tensorkiln, onnxruntime, openvino, application, pytorch)
}
"""Each returns a function from feeds to outputs, and what the engine says of itself."""


def answers(name, path, feeds_path, threads, outputs_path, settings="{}"):
    feeds = dict(np.load(feeds_path))
    run, facts = ENGINES[name](path, int(threads), **json.loads(settings))
    np.savez(outputs_path, *run(feeds))
    yield facts
    for seconds in sys.stdin:
        run(feeds)
        times, deadline = [], time.perf_counter() + float(seconds)
        while len(times) < _LEAST_RUNS or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(feeds)
            times.append(time.perf_counter() - start)
        time.sleep(_SETTLE_SECONDS)
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        yield {"ms": 1e3 * np.median(times), "mib": int(peak) / 1024}


def main():
    with os.fdopen(os.dup(1), "w", buffering=1) as channel:
        os.dup2(2, 1)  # What an engine prints must not pass for an answer.
        try:
            for answer in answers(*sys.argv[1:]):
                print(json.dumps(answer), file=channel)
        except Exception as error:
            print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=channel)


if __name__ == "__main__":
    main()
