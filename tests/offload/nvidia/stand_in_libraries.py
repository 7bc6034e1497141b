"""Builds the stand-ins for cuDNN and cuBLASLt, against NVIDIA's headers and the stand-in driver."""

import ctypes
import hashlib
import os
import subprocess

import platformdirs

from tests.support import cuda_stand_in
from tests.support.tools import needs

HEADERS = platformdirs.user_cache_path("tensorkiln") / "nvidia-headers"
SOURCES = cuda_stand_in.ROOT / "tests/offload/nvidia/stand_ins"
FILES = {
    "cudnn": ("cudnn.cpp", "libcudnn.so.9"),
    "cublas": ("cublasLt.cpp", "libcublasLt.so.13"),
}
GXX = ("g++", "-std=c++20", "-Wall", "-Wno-deprecated-declarations", "-isystem", str(HEADERS))

CAN_BUILD = (HEADERS / "cudnn.h").exists() and cuda_stand_in.can_build()
ADVICE = "g++ and NVIDIA's headers: bash .ci/tools; bash .ci/nvidia-headers"
needs_headers = needs(CAN_BUILD, ADVICE)

_TEXTS = [x.read_bytes() for x in (*sorted(SOURCES.iterdir()), cuda_stand_in.SOURCES / "hooks.h")]
FOLDER = cuda_stand_in.CACHE / f"libraries-{hashlib.sha256(b''.join(_TEXTS)).hexdigest()[:20]}"


def build():
    FOLDER.mkdir(parents=True, exist_ok=True)
    for source, soname in FILES.values():
        if not (FOLDER / soname).exists():
            driver = cuda_stand_in.library_folder() / cuda_stand_in.DRIVER
            partial = FOLDER / f"{soname}.{os.getpid()}"
            flags = "-O1", "-shared", "-fPIC", f"-Wl,-soname,{soname},-Bsymbolic,--no-undefined"
            inputs = "-I", cuda_stand_in.SOURCES, SOURCES / source, driver
            subprocess.run([*GXX, *flags, *inputs, "-o", partial], check=True)
            partial.rename(FOLDER / soname)


def count(library, what):
    """How many `Handles` or `Descriptors` a stand-in has now, or its `LayersRun` so far."""
    loaded = ctypes.CDLL(str(FOLDER / FILES[library][1]))
    return ctypes.c_long.in_dll(loaded, f"standIn{what}").value
