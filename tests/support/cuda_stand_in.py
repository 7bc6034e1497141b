"""Builds and loads tests/gpu/stand_in, a libcuda.so.1 that interprets PTX on the CPU.

`python -m tests.support.cuda_stand_in` prints the folder to put in `LD_LIBRARY_PATH`.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import platformdirs

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests/gpu/stand_in"
DRIVER = "libcuda.so.1"
PRIVATE_DRIVER = "libcuda_stand_in.so"
"""The same under another name, which a process can load without seeming to have a GPU."""
CACHE = platformdirs.user_cache_path("tensorkiln") / "cuda-stand-in"
FLAGS = (
    *("-std=c++20", "-O2", "-march=native", "-fPIC", "-fvisibility=hidden", "-Wall"),
    *("-Wno-parentheses", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fvect-cost-model=dynamic"),
)


def cuda_headers():
    """The folder of cuda.h in NVIDIA's wheel, or None."""
    spec = importlib.util.find_spec("nvidia")
    folders = (Path(x) / "cu13/include" for x in (spec.submodule_search_locations if spec else ()))
    return next((folder for folder in folders if (folder / "cuda.h").exists()), None)


def can_build():
    return bool(shutil.which("g++") and cuda_headers())


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _gxx(*arguments):
    done = subprocess.run(["g++", *FLAGS, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The stand-in for CUDA does not compile:\n{done.stderr}")
    sys.stderr.write(done.stderr)
    return done.stdout


def _with_own_headers(source):
    text = source.read_text()
    return text, [*map(_with_own_headers, (SOURCES / x for x in re.findall(r'"(\w+\.h)"', text)))]


def _build(folder, objects, header):
    scratch = folder.with_suffix(".partial")
    scratch.mkdir(exist_ok=True)
    names = re.findall(r"^ +(CUDA_SUCCESS|CUDA_ERROR_\w+) += \d+", header, re.M)
    (scratch / "error_names.inc").write_text("".join(f'{{{x}, "{x}"}},\n' for x in names))

    def compile_one(source):
        if not objects[source].exists():
            made = scratch / objects[source].name
            _gxx("-isystem", cuda_headers(), "-I", scratch, "-c", source, "-o", made)
            made.rename(objects[source])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(compile_one, objects))
    for name in (DRIVER, PRIVATE_DRIVER):
        linking = f"-Wl,-soname,{name},-Bsymbolic,--no-undefined"
        _gxx("-shared", linking, *objects.values(), "-ldl", "-o", scratch / name)
    scratch.rename(folder)


@cache
def library_folder():
    """Builds whatever has changed, and gives the folder that holds the library."""
    if not can_build():
        raise RuntimeError("The stand-in for CUDA needs g++ and nvidia-cuda-runtime: uv sync")
    header = (cuda_headers() / "cuda.h").read_text()
    # The macros name the compiler's version and this processor's features.
    tools = _digest(FLAGS, header, sorted(_gxx("-dM", "-E", "-xc++", os.devnull).splitlines()))
    objects = {
        source: CACHE / f"{source.stem}-{_digest(tools, _with_own_headers(source))}.o"
        for source in sorted(SOURCES.glob("*.cpp"))
    }
    folder = CACHE / _digest(*(path.name for path in objects.values()))
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _build(folder, objects, header)
    return folder


def environment():
    """The variables with which a new process finds the stand-in as its driver."""
    folders = [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def install():
    """Makes the stand-in the driver of this process, and of those that it starts."""
    os.environ.update(environment())
    return Hooks(library_folder() / DRIVER)


def run_on_stand_in(*arguments, env=None):
    """Runs Python with these arguments on the stand-in, and gives its output. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment() | (env or {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Hooks:
    """What tests/gpu/stand_in/hooks.h declares. By default, of the driver that this process has."""

    def __init__(self, path=DRIVER):
        self.library = ctypes.CDLL(str(path))
        self.library.standInCount.restype = ctypes.c_long
        self.library.standInLastFault.restype = ctypes.c_char_p
        self.library.standInBytesInUse.restype = ctypes.c_size_t
        self.library.standInMemory.restype = ctypes.c_void_p
        self.library.standInMemory.argtypes = ctypes.c_uint64, ctypes.c_size_t

    def count(self, name):
        return self.library.standInCount(name.encode())

    def last_fault(self):
        return self.library.standInLastFault().decode()

    def bytes_in_use(self):
        return self.library.standInBytesInUse()


if __name__ == "__main__":
    print(library_folder())
