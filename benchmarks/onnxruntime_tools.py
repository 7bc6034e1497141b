"""Times what ONNX Runtime's tools write: `python -m benchmarks.onnxruntime_tools`.

Each file is compiled for the shapes that it is fed, and takes turns with the plain one.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk
from benchmarks.accuracy import error, reference
from benchmarks.models import MODELS, Entry, graph
from benchmarks.turns import Contestant, take_turns
from tensorkiln.runtime.model import package_of
from tests.onnxruntime_tools import networks, tools

THREADS = 2
ENTRIES = {
    **{name: MODELS[name] for name in ("minilm", "resnet18", "mobilenet")},
    "lstm": Entry("LSTM", graph("lstm", partial(networks.lstm, 256, 256)), open_sizes=(100, 1)),
}


def recipes(name):
    """Gives the tools that make each file, by its title."""
    samples = [ENTRIES[name].feeds(seed) for seed in (1, 2)]
    extended, full = (partial(tools.session_optimiser, level=n) for n in ("extended", "all"))
    static = partial(tools.static_quantiser, samples=samples, per_channel=True)
    operators, pairs = (partial(static, form=form) for form in ("QOperator", "QDQ"))
    if name == "lstm":
        return {"optimised": [full], "dynamic": [tools.dynamic_quantiser]}
    if name == "minilm":
        transformers = tools.transformer_optimiser
        return {
            "optimised": [full],
            "Attention": [transformers],
            "MultiHeadAttention": [partial(transformers, multi_head=True)],
            "float16": [partial(transformers, float16=True)],
            "dynamic": [tools.dynamic_quantiser],
            "QAttention": [transformers, tools.dynamic_quantiser],
            "QOperator": [operators],
        }
    # As its documentation asks, batch normalisation is folded before quantising.
    folded = partial(tools.session_optimiser, level="basic")
    return {
        "FusedConv": [extended],
        "NCHWc": [full],
        "QDQ": [folded, pairs],
        "QOperator": [folded, operators],
        "QOperator, channels last": [folded, operators, full],
    }


def compare(name, target, rounds, folder):
    entry, contestants, facts = ENTRIES[name], {}, {}
    feeds = entry.feeds()
    onnx.save(onnx.load(entry.path()), plain := folder / "plain.onnx")
    for number, (title, steps) in enumerate({"plain": [], **recipes(name)}.items()):
        path = tools.apply(steps, plain, folder)
        model = tk.compile(path, target, {key: array.shape for key, array in feeds.items()})
        model.save(package := folder / f"{number}.tkm")
        worst = error(model.run(feeds), reference(path, feeds))
        facts[title] = f"{len(package_of(model).manifest.calls)} | {worst:.0e}"
        contestants[title] = Contestant("tensorkiln", package)
    standings = take_turns(contestants, feeds, THREADS, rounds)
    times = {title: np.array(each.times) for title, each in standings.items()}
    for title, own in times.items():
        timing = f"{np.median(own):.2f} | {np.median(own / times['plain']):.2f}"
        print(f"| {entry.title} | {title} | {timing} | {facts[title]} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ENTRIES)}")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - ENTRIES.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "ONNX Runtime laid out")
    print(
        "| Model | File | ms | Over the plain file | Kernels | Error |\n|---|---|--:|--:|--:|--:|"
    )
    for name in options.names or ENTRIES:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, f"{options.target} -num-cores={THREADS}", options.rounds, Path(folder))


if __name__ == "__main__":
    main()
