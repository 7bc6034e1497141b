"""One text generator in a process of its own, which `benchmarks.decoder_turns` starts.

Each line of its input asks for a `count` of greedy tokens: after a new `prompt`, or else after
those that it gave last. Each answer is a line of JSON. It imports only what the engine needs, as
its memory is measured, and GenAI's Python may have no Tensorkiln.
"""

import ctypes
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

Engine = tuple[Callable[[list[int]], Iterator[int]], dict]
"""A function from a prompt to the tokens after it, and what the engine says of itself."""


def tensorkiln(path: str, threads: int, capacity: int) -> Engine:
    import tensorkiln as tk

    model = tk.Generator(path, threads=threads)

    def tokens(prompt: list[int]) -> Iterator[int]:
        return model.tokens(prompt, max_new_tokens=capacity - len(prompt), temperature=0, stop=())

    return tokens, {}


def genai(path: str, threads: int, capacity: int) -> Engine:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(path)
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    model = og.Model(config)
    options = og.GeneratorParams(model)
    # The least length keeps it from stopping at the end of its answer.
    options.set_search_options(do_sample=False, min_length=capacity, max_length=capacity)

    def tokens(prompt: list[int]) -> Iterator[int]:
        generator = og.Generator(model, options)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens, {"version": og.__version__}


def llama_cpp(path: str, threads: int, capacity: int, driver: str, flash: bool) -> Engine:
    library = ctypes.CDLL(driver)
    library.open_model.restype = ctypes.c_long
    if not (weight_bytes := library.open_model(os.fsencode(path), threads, capacity, flash)):
        raise RuntimeError(f"llama.cpp could not open {path}")

    def tokens(unread: list[int]) -> Iterator[int]:
        library.forget()
        while (
            token := library.next_token((ctypes.c_int * len(unread))(*unread), len(unread))
        ) >= 0:
            yield token
            unread = [token]

    return tokens, {"weight_bytes": weight_bytes}


ENGINES = {each.__name__: each for each in (tensorkiln, genai, llama_cpp)}


def answers(name: str, settings: str) -> Iterator[dict]:
    generate, facts = ENGINES[name](**json.loads(settings))
    yield facts
    for request in map(json.loads, sys.stdin):
        answer, first = {}, []
        if "prompt" in request:
            source = None  # The last cache is freed before the next one is made.
            start = time.perf_counter()
            source = generate(request["prompt"])
            first = [next(source)]
            answer["prompt_s"] = time.perf_counter() - start
        start = time.perf_counter()
        rest = list(islice(source, request["count"]))
        answer["decode_s"] = time.perf_counter() - start
        if len(rest) < request["count"]:
            raise RuntimeError(f"it stopped after {len(rest)} of {request['count']} tokens")
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        yield answer | {"tokens": list(map(int, first + rest)), "peak_bytes": 1024 * int(peak)}


def main() -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as channel:
        os.dup2(2, 1)  # What an engine prints must not pass for an answer.
        try:
            for answer in answers(*sys.argv[1:]):
                print(json.dumps(answer), file=channel)
        except Exception as error:
            print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=channel)


if __name__ == "__main__":
    main()
