"""Compares MiniLM's fast embeddings with float32's: `python -m benchmarks.embeddings`."""

import argparse
import random
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as tk
from benchmarks.models import MINILM, MODELS, hf_hub_download
from benchmarks.race import FAST
from benchmarks.tuning import heading, row

LEAST_COSINE, LENGTH, COUNT = 0.99999, 128, 300


def python_reference():
    """Gives a seeded sample of the sentences of the language reference that comes with Python."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    pieces = {piece for each in paragraphs for piece in re.split(r"(?<=\.) (?=[A-Z])", each)}
    prose = sorted(piece for piece in pieces if re.fullmatch(r"[A-Z][^=*>|]{15,}\.", piece))
    return random.Random(0).sample(prose, COUNT)


def embed(model, encodings):
    """Averages each text's tokens, without the padding, as sentence-transformers does."""
    vectors = []
    for each in encodings:
        feeds = {
            "input_ids": np.int64([each.ids]),
            "attention_mask": np.int64([each.attention_mask]),
            "token_type_ids": np.int64([each.type_ids]),
        }
        (states,) = model.run(feeds)
        vectors.append(states[feeds["attention_mask"] == 1].mean(axis=0, dtype=np.float64))
    return np.array(vectors)


def cosines(first, second):
    return np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--sentences", type=Path, help="a text file with one on each line")
    options = parser.parse_args()
    lines = options.sentences.read_text().splitlines() if options.sentences else python_reference()
    if not (sentences := [line for line in lines if line.strip()]):
        parser.error("the file has no sentences")

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(LENGTH)
    tokenizer.no_padding()
    bare = tokenizer.encode_batch(sentences)
    tokenizer.enable_padding(length=LENGTH)
    padded = tokenizer.encode_batch(sentences)

    path, fast = MODELS["minilm"].path(), f"{options.target} {FAST}"
    fixed = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, LENGTH))
    expected, least = embed(tk.compile(path, options.target), bare), []
    heading("Shapes", "Sentences", "Smallest cosine", "Mean cosine")
    for title, shapes, encodings in (("Open", None, bare), (f"Padded to {LENGTH}", fixed, padded)):
        found = cosines(embed(tk.compile(path, fast, shapes), encodings), expected)
        row(title, len(found), f"{found.min():.8f}", f"{found.mean():.8f}")
        least.append(found.min())
    return 0 if np.min(least) >= LEAST_COSINE else f"A cosine is below {LEAST_COSINE}."


if __name__ == "__main__":
    sys.exit(main())
