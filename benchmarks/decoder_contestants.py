"""Enters Tensorkiln, GenAI and llama.cpp in a race of decoders, with the bytes that each reads."""

import json
import math
import subprocess
import sys
import time
from pathlib import Path

import onnx

from benchmarks import llama_cpp_build
from benchmarks.compiling import SOURCE, CompileError, write_bytecode
from benchmarks.decoder_files import export_python, genai_folder
from benchmarks.decoder_turns import Contestant
from benchmarks.turns import ending, environment_for
from tensorkiln.runtime.package_file import read_package

_COMPILE = """
import sys, tensorkiln as tk
folder, target, output = sys.argv[1:]
tk.Generator(folder, target=target).save(output)
"""


def model_config(folder: Path) -> dict:
    return json.loads((folder / "genai_config.json").read_text())["model"]


def cache_elements(folder: Path) -> int:
    """Counts the keys' and values' numbers at one position."""
    decoder = model_config(folder)["decoder"]
    return 2 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]


def file_bytes(folder: Path) -> tuple[int, int]:
    """Gives the bytes of the weights, and of the rotary tables, of which a token reads one row."""
    sizes = {
        each.name: math.prod(each.dims)
        * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    }
    rotary = sizes.pop("cos_cache") + sizes.pop("sin_cache")
    return sum(sizes.values()), rotary


def ours(size: str, target: str, threads: int, scratch: Path) -> tuple[Contestant, float]:
    """Compiles with an empty kernel cache, and gives the seconds from starting Python too."""
    folder, output = genai_folder(size), scratch / "package"
    write_bytecode(SOURCE)
    command = [sys.executable, "-P", "-c", _COMPILE, folder, target, output]
    environment = environment_for(None) | {"TENSORKILN_CACHE_DIR": str(scratch / "kernels")}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise CompileError(done.stderr.strip() or ending(done.returncode))
    stored = sum(read_package(each).weights.nbytes for each in output.glob("*.tkm"))
    facts = {"weight_bytes": stored - file_bytes(folder)[1]}
    facts["cache_bytes"] = 4 * cache_elements(folder)
    return Contestant("tensorkiln", output, threads, facts), seconds


def peers(size: str, instructions: str, threads: int, scratch: Path) -> dict[str, Contestant]:
    """Gives llama.cpp twice, since flash attention may or may not be its faster way."""
    folder, driver = genai_folder(size), llama_cpp_build.driver(instructions, scratch)
    gguf, elements = llama_cpp_build.gguf(size, driver), cache_elements(folder)
    facts = {"weight_bytes": file_bytes(folder)[0], "cache_bytes": 4 * elements}
    found = {"genai": Contestant("genai", folder, threads, facts, python=export_python())}
    for name, flash in {"llama.cpp": False, "llama.cpp-flash": True}.items():
        settings = {"driver": driver, "flash": flash}
        found[name] = Contestant(
            "llama_cpp", gguf, threads, {"cache_bytes": 2 * elements}, settings
        )
    return found
