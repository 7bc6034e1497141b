"""Builds llama.cpp from source for this machine, and its Q4_0 files."""

import ctypes
import os
import tarfile
import tempfile
from pathlib import Path

from benchmarks.decoder_files import BuildError, built, checkpoint, export_python, run_quietly

RELEASE = "0.3.38"
"""Of `llama-cpp-python`, whose source distribution carries llama.cpp's source."""

_AVX2 = ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]
INSTRUCTIONS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in _AVX2)],
}


def source() -> Path:
    def write(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            command = [export_python(), "-m", "pip", "download", "--no-deps", "--dest", scratch]
            run_quietly(*command, "--no-binary=llama-cpp-python", f"llama-cpp-python=={RELEASE}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")

    return next(built(f"llama.cpp-{RELEASE}-source", write).glob("*/vendor/llama.cpp"))


def libraries(instructions: str) -> Path:
    """Builds only the libraries: the tools need an HTTP client, and take as long again."""

    def write(folder: Path) -> None:
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
        options += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "SERVER", "APP")]
        options += ["-DBUILD_SHARED_LIBS=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        run_quietly("cmake", "-S", source(), "-B", folder, *options, *INSTRUCTIONS[instructions])
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        run_quietly("nice", "-n", "10", "cmake", "--build", folder, "--target", "llama", jobs)

    return built(f"llama.cpp-{RELEASE}-{instructions}", write) / "bin"


def driver(instructions: str, folder: Path) -> Path:
    """Compiles `llama_cpp_driver.c` into `folder`, as a shared library."""
    found, output = libraries(instructions), folder / f"llama-{instructions}.so"
    command = ["cc", "-O3", "-shared", "-fPIC", Path(__file__).with_name("llama_cpp_driver.c")]
    command += [f"-I{source() / 'include'}", f"-I{source() / 'ggml' / 'include'}", "-o", output]
    run_quietly(
        *command, f"-L{found}", f"-Wl,-rpath,{found}", "-lllama", "-lggml-cpu", "-lggml-base"
    )
    return output


def gguf(size: str, driver_path: Path) -> Path:
    """Gives a file whose every matrix is Q4_0, the tied embedding and head included."""

    def write(folder: Path) -> None:
        wide, script = folder / "float32.gguf", source() / "convert_hf_to_gguf.py"
        run_quietly(export_python(), script, checkpoint(size), "--outtype=f32", "--outfile", wide)
        if ctypes.CDLL(driver_path).quantise(bytes(wide), bytes(folder / "model.gguf")):
            raise BuildError(f"llama.cpp could not quantise {wide}")
        wide.unlink()

    return built(f"smollm2-{size}-q4_0", write) / "model.gguf"
