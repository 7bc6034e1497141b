"""A decoder's perplexity on real text, from Tensorkiln and from ONNX Runtime on the same file."""

import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as tk
from benchmarks.decoder_contestants import model_config
from benchmarks.engine import onnxruntime_session

SCORED = 2048
CHUNK = 256
"""The logits of all the positions at once would take 400 MB."""

Step = Callable[[dict[str, np.ndarray]], np.ndarray]
"""Gives the logits of further tokens, and keeps its own cache."""


def text_tokens(folder: Path, count: int) -> list[int]:
    """Gives the start of the language reference that comes with Python."""
    from tokenizers import Tokenizer

    names = dict.fromkeys(["execmodel", "objects", "types", *topics])
    # Its lines are wrapped and indented, as little of the training text was.
    paragraphs = [each for name in names for each in topics[name].split("\n\n")]
    text = "\n\n".join(" ".join(each.split()) for each in paragraphs)
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text[: 8 * count]).ids[:count]


def tensorkiln_step(folder: Path, target: str, threads: int) -> Step:
    stream = tk.compile(folder / "model.onnx", target, threads=threads, state="auto").stream()
    return lambda feeds: stream.run(feeds)[0]


def onnxruntime_step(folder: Path, threads: int) -> Step:
    session = onnxruntime_session(folder / "model.onnx", threads)
    decoder = model_config(folder)["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    past = {each.name: empty for each in session.get_inputs() if each.name.startswith("past")}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]

    def step(feeds: dict[str, np.ndarray]) -> np.ndarray:
        logits, *present = session.run(outputs, feeds | past)
        past.update(zip(past, present, strict=True))
        return logits

    return step


def perplexity(step: Step, tokens: list[int]) -> float:
    """Scores each token but the first, given all those before it."""
    given, wanted, loss = np.array(tokens[:-1]), np.array(tokens[1:]), 0.0
    for start in range(0, len(given), CHUNK):
        ids = given[None, start : start + CHUNK]
        mask = np.ones((1, start + ids.size), np.int64)
        logits = step({"input_ids": ids, "attention_mask": mask})[0]
        logits = logits - logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(ids.size), wanted[start : start + CHUNK]]
        loss += float((np.log(np.exp(logits).sum(axis=1)) - chosen).sum())
    return math.exp(loss / len(wanted))
