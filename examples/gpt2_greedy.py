"""Generates text with DistilGPT2 from one compile, and compares the tokens with ONNX Runtime's.

    uv run --group export-models examples/gpt2_greedy.py "The kiln was hot, and"

The prompt and the key-value cache have symbolic lengths, so one package serves the prompt and every
step after it. The first run exports the model into Tensorkiln's cache folder. Only that needs
torch, and `--export-python` names another interpreter to do it with.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import platformdirs

import tensorkiln as tk

SPACE, NEWLINE = "\u0120", "\u010a"
"""How GPT-2's vocabulary spells those."""


def exported(folder: Path, python: str) -> Path:
    if not (folder / "vocabulary.json").exists():
        script = Path(__file__).with_name("gpt2_export.py")
        if subprocess.run([python, script, folder], stdout=sys.stderr).returncode:
            sys.exit("The export failed. It needs the dependency group export-models.")
    return folder / "model.onnx"


def encode(text: str, vocabulary: dict[str, int]) -> list[int]:
    """The longest token at each place. For plain English that is nearly always GPT-2's choice."""
    rest, tokens = text.replace(" ", SPACE).replace("\n", NEWLINE), []
    while rest:
        length = max(n for n in range(1, len(rest) + 1) if rest[:n] in vocabulary)
        tokens.append(vocabulary[rest[:length]])
        rest = rest[length:]
    return tokens


def decode(tokens: list[int], vocabulary: dict[str, int]) -> str:
    words = {token: word for word, token in vocabulary.items()}
    return "".join(words[token] for token in tokens).replace(SPACE, " ").replace(NEWLINE, "\n")


def generate(run, empty_cache: dict[str, np.ndarray], prompt: list[int], count: int) -> list[int]:
    cache, new, generated = empty_cache, prompt, []
    for _ in range(count):
        logits, *present = run({"tokens": np.array([new], np.int64), **cache})
        cache, new = dict(zip(cache, present, strict=True)), [int(logits.argmax())]
        generated += new
    return generated


def main() -> int:
    cache = os.environ.get("TENSORKILN_CACHE_DIR") or platformdirs.user_cache_dir("tensorkiln")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The kiln was hot, and the potter said that")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--folder", type=Path, default=Path(cache, "exports", "distilgpt2"))
    parser.add_argument("--export-python", default=sys.executable, help="a Python that has torch")
    options = parser.parse_args()
    if not (options.prompt and options.prompt.isascii() and options.prompt.isprintable()):
        parser.error("the prompt must be printable ASCII text")

    path = exported(options.folder, options.export_python)
    vocabulary = json.loads((options.folder / "vocabulary.json").read_text())
    prompt = encode(options.prompt, vocabulary)
    model = tk.compile(path, target=options.target)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    empty_cache = {
        spec.name: np.zeros([0 if isinstance(n, str) else n for n in spec.shape], np.float32)
        for spec in model.inputs[1:]
    }

    answers = []
    engines = {"Tensorkiln": model.run, "ONNX Runtime": lambda feeds: session.run(None, feeds)}
    for name, run in engines.items():
        start = time.perf_counter()
        answers.append(generate(run, empty_cache, prompt, options.tokens))
        rate = options.tokens / (time.perf_counter() - start)
        print(f"{name}, {rate:.0f} tokens/s: {decode(prompt + answers[-1], vocabulary)!r}")
    is_same = answers[0] == answers[1]
    print(f"The {options.tokens} tokens are {'the same' if is_same else 'different'}.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
