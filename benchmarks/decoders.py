"""Races 4-bit SmolLM2 against llama.cpp and ONNX Runtime GenAI: `python -m benchmarks.decoders`.

It needs the dependency groups `bench` and `export-models`, CMake, and compilers for C and C++.
`TENSORKILN_EXPORT_PYTHON` can name another Python that has `export-models`.
"""

import argparse
import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import tensorkiln as tk
from benchmarks import decoder_contestants as entries
from benchmarks import llama_cpp_build, perplexity
from benchmarks.compiling import CompileError
from benchmarks.decoder_files import REPOSITORIES, BuildError, genai_folder, run_quietly
from benchmarks.decoder_report import faults, report
from benchmarks.decoder_turns import GENERATED, first_tokens, take_turns

PARTS = ("speed", "contexts", "bandwidth", "start", "perplexity")
PROMPT = 256
SHORT_PROMPT = 16
LARGE_BUFFER = 1 << 30


def read_bandwidth(size: int, threads: int, scratch: Path) -> float:
    """Gives the bytes a second at which the threads read a buffer of `size` bytes."""
    if not (program := scratch / "bandwidth").exists():
        source = Path(__file__).with_name("bandwidth.c")
        run_quietly("cc", "-O3", "-march=native", "-pthread", source, "-o", program)
    return float(run_quietly(program, str(size), str(threads)))


def race(size: str, options: Namespace, scratch: Path) -> dict:
    """Gives the records of each part that was asked for, and `failures` outside the turns."""
    folder, parts, turns = genai_folder(size), set(options.parts), options.turns
    result = {"title": REPOSITORIES[size].split("/")[1], "failures": [], "races": []}
    target, contestants = f"{options.target} -num-cores={options.threads}", {}
    if parts & {"speed", "contexts", "start"}:
        if not options.no_peers:
            contestants = entries.peers(size, options.llama_cpp, options.threads, scratch)
        try:
            ours, result["cold_s"] = entries.ours(size, target, options.threads, scratch)
            contestants = {"tensorkiln": ours} | contestants
        except CompileError as failure:
            result["failures"].append(str(failure))

    weight_bytes, rates = entries.file_bytes(folder)[0], []

    def measure_bandwidth() -> None:
        if "bandwidth" in parts:
            rates.append(read_bandwidth(weight_bytes, options.threads, scratch))

    measure_bandwidth()
    if "speed" in parts:
        prompt = perplexity.text_tokens(folder, PROMPT)
        records = take_turns(contestants, prompt, turns, True, measure_bandwidth)
        context = PROMPT + GENERATED // 2
        result["races"].append({"prompt": PROMPT, "context": context, "records": records})
    for context in options.contexts if "contexts" in parts else ():
        # A long prompt is too slow to read for each turn, so the turns straddle the context.
        prompt = perplexity.text_tokens(folder, context - turns * GENERATED // 2)
        records = take_turns(contestants, prompt, turns, False, measure_bandwidth)
        result["races"].append({"context": context, "records": records})
    if "bandwidth" in parts:
        large = read_bandwidth(LARGE_BUFFER, options.threads, scratch)
        result["bandwidth"] = {"buffer_bytes": weight_bytes, "rates": rates, "large_rate": large}
    if "start" in parts:
        prompt = perplexity.text_tokens(folder, SHORT_PROMPT)
        records = first_tokens(contestants, prompt, min(turns, 3))
        result["start"] = {"prompt": SHORT_PROMPT, "records": records}
    if "perplexity" in parts:
        try:
            result["perplexity"] = perplexities(size, target, options.threads)
        except tk.TensorkilnError as failure:
            result["failures"].append(str(failure))
    return result


def perplexities(size: str, target: str, threads: int) -> dict:
    folder = genai_folder(size, "int4-all-logits")
    tokens = perplexity.text_tokens(folder, perplexity.SCORED + 1)
    ours = perplexity.perplexity(perplexity.tensorkiln_step(folder, target, threads), tokens)
    theirs = perplexity.perplexity(perplexity.onnxruntime_step(folder, threads), tokens)
    return {"tokens": len(tokens) - 1, "tensorkiln": ours, "onnxruntime": theirs}


def parsed(arguments: list[str] | None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", help=f"of {', '.join(REPOSITORIES)} (default: both)")
    parser.add_argument("--target", default="llvm", help='of our build: "llvm -mattr=-avx512f"')
    parser.add_argument(
        "--llama-cpp",
        choices=llama_cpp_build.INSTRUCTIONS,
        help="its instructions (default: avx2 if the target drops this machine's AVX-512)",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only Tensorkiln")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--contexts", nargs="*", type=int, default=[2048], metavar="TOKENS")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args(arguments)
    options.sizes = options.sizes or list(REPOSITORIES)
    if unknown := set(options.sizes) - REPOSITORIES.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    if min(options.turns, options.threads) < 1:
        parser.error("--turns and --threads must be at least 1")
    margin = options.turns * GENERATED // 2
    if "contexts" in options.parts and not all(
        margin < n < 8190 - margin for n in options.contexts
    ):
        parser.error(f"with these turns, a context must be between {margin} and {8190 - margin}")
    try:
        dropped = set(tk.Target("llvm").cpu.features) - set(tk.Target(options.target).cpu.features)
    except tk.TensorkilnError as failure:
        parser.error(str(failure))
    options.llama_cpp = options.llama_cpp or ("avx2" if "avx512f" in dropped else "native")
    return options


def main(arguments: list[str] | None = None) -> str | int:
    options, results = parsed(arguments), []
    options.output.mkdir(parents=True, exist_ok=True)
    for size in options.sizes:
        print(f"Racing {REPOSITORIES[size]}", file=sys.stderr)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                results.append(race(size, options, Path(scratch)))
        except BuildError as failure:
            return str(failure)
        text = report(results, options.target, options.threads, options.llama_cpp)
        (options.output / "decoders.json").write_text(json.dumps(results, indent=2))
        (options.output / "decoders.md").write_text(text)
    print(text)
    return "\n".join(faults(results)) or 0


if __name__ == "__main__":
    sys.exit(main())
