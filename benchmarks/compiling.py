"""Times the `compile` command, as a user runs it."""

import compileall
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import tensorkiln as tk
from benchmarks.turns import ending, environment_for

SOURCE = Path(tk.__file__).parents[1]


class CompileError(Exception):
    pass


@cache
def write_bytecode(source):
    """An installed package has its bytecode, and a fresh checkout would be timed making it."""
    compileall.compile_dir(source / "tensorkiln", quiet=2)


def timed_compile(model, package, kernel_cache, target, shapes=None, source=None):
    """Gives the seconds from starting Python to the written package.

    The command always compiles: of the cache, it uses only the kernels.
    """
    write_bytecode(source or SOURCE)
    command = [sys.executable, "-P", "-m", "tensorkiln", "compile", model, "-o", package]
    command += ["--target", target]
    if shapes:
        command += ["--input-shapes", " ".join(f"{n}:{list(shape)}" for n, shape in shapes.items())]
    environment = environment_for(source) | {"TENSORKILN_CACHE_DIR": str(kernel_cache)}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr.strip() or ending(done.returncode))
    return time.perf_counter() - start
