"""Races a cached `tk.compile` against ONNX Runtime, from the start of the process.

    python -m benchmarks.starting [MODEL or SUITE ...]

Each model is first compiled into an empty cache. Both engines are given the same file and threads,
and no shapes unless asked. Files are in the page cache for both.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.compiling import SOURCE, write_bytecode
from benchmarks.models import NAMES_HELP, entries_named
from benchmarks.report import cpu_name, gist, markdown_table
from benchmarks.turns import ending, environment_for
from tensorkiln.base.note_cache import LIMIT_VARIABLE

OPENINGS = {
    "tensorkiln": """
import tensorkiln as tk
run = tk.compile(path, f"{target} -num-cores={threads}", shapes).run
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = threads, 3
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
run = lambda feeds: session.run(None, feeds)
""",
}
# It imports nothing for itself before it is ready, as that would be done for an engine too.
PROGRAM = """
import sys, time
path, target, threads, shapes, feeds_path, start = {arguments!r}
{opening}
ready, processor = time.monotonic() - start, time.process_time()
import numpy
run(dict(numpy.load(feeds_path)))
result = time.monotonic() - start
import json
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
mib, compiled = int(peak.split()[1]) / 1024, "llvmlite" in sys.modules
print(json.dumps(dict(ready=ready, processor=processor, result=result, mib=mib, compiled=compiled)))
"""
COLUMNS = {
    "ready": ("Ready, s", ".2f"),
    "result": ("First result, s", ".2f"),
    "processor": ("CPU time until ready, s", ".2f"),
    "mib": ("Peak memory, MiB", ".0f"),
}


def start(engine, arguments, cache):
    """Runs an engine in a new process, and returns its figures."""
    environment = environment_for(SOURCE) | {"TENSORKILN_CACHE_DIR": str(cache)}
    environment.pop(LIMIT_VARIABLE, None)
    program = PROGRAM.format(arguments=(*arguments, time.monotonic()), opening=OPENINGS[engine])
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{engine} failed: {gist(done.stderr.strip() or ending(done.returncode))}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(entry, target, fixes_shapes, rounds):
    """Returns each engine's median figures, and those of the cold compile."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(feeds_path := Path(folder, "feeds.npz"), **(feeds := entry.feeds()))
        shapes = {name: array.shape for name, array in feeds.items()} if fixes_shapes else None
        arguments = str(entry.path()), target, entry.threads, shapes, str(feeds_path)
        cold = start("tensorkiln", arguments, cache := Path(folder, "cache"))
        starts = {engine: [] for engine in OPENINGS}
        for _ in range(rounds):
            for engine, figures in starts.items():
                figures.append(start(engine, arguments, cache))
    if any(figures["compiled"] for figures in starts["tensorkiln"]):
        sys.exit(f"{entry.title} did not start from the cache.")
    medians = {
        engine: {name: median(each[name] for each in figures) for name in COLUMNS}
        for engine, figures in starts.items()
    }
    return {"title": entry.title, "cold": cold, **medians}


def table(results):
    def row(result):
        ours, theirs = result["tensorkiln"], result["onnxruntime"]
        pairs = (f"{ours[x]:{form}} / {theirs[x]:{form}}" for x, (_, form) in COLUMNS.items())
        ratio, cold = theirs["ready"] / ours["ready"], result["cold"]["ready"]
        return [result["title"], *pairs, f"{ratio:.2f}", f"{cold:.1f}"]

    headings = ["Model", *(heading for heading, _ in COLUMNS.values())]
    return markdown_table([*headings, "Times as soon", "Cold, s"], map(row, results))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=NAMES_HELP)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--fixed-shapes", action="store_true", help="give Tensorkiln the shapes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args(arguments)
    write_bytecode(SOURCE)
    results = []
    for entry in entries_named(options.models, parser):
        print(entry.title, file=sys.stderr, flush=True)
        results.append(measure(entry, options.target, options.fixed_shapes, options.rounds))
    print(f"{cpu_name()}, target `{options.target}`. Pairs are Tensorkiln / ONNX Runtime.\n")
    print(table(results))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
