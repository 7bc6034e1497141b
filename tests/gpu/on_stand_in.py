"""Runs models for `cuda` on stand_in_driver.cpp, in a process that has loaded that."""

import ctypes
import gc
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkiln as tk
from tensorkiln.assemble import workers
from tensorkiln.runtime.model import executable_of
from tensorkiln.targets.gpu.codegen import nvrtc
from tests.gpu.layers import LAYERS
from tests.support.models import Fed, assert_matches, check, ints, onnx_runtime, random, single_node


def compile_for_this_cpu(source, arch):
    path = tempfile.mkdtemp(dir=sys.argv[1]) + "/kernel.so"
    grids = "".join(
        f"GRID({name})\n" for name in re.findall(r"^TK_KERNEL.*?\) (\w+)", source, re.M)
    )
    command = ["g++", "-shared", "-fPIC", "-w", "-fsanitize=alignment", "-fno-sanitize-recover"]
    command += ["-include", Path(__file__).with_name("stand_in_kernel.h"), "-xc++", "-", "-o", path]
    subprocess.run(command, input=source + grids, text=True, check=True)
    return nvrtc.Cubin(path.encode(), "", "")


if __name__ == "__main__":
    driver, workers.MIN_JOBS = ctypes.CDLL("libcuda.so.1"), sys.maxsize
    target = tk.Target("cuda")
    tk.compile(single_node("Neg", Fed(random(3)))[0], target)
    assert not ctypes.c_int.in_dll(driver, "starts").value, "a fork after this could not use CUDA"

    nvrtc.compile_cuda, callers_context = compile_for_this_cpu, ctypes.c_void_p(0x1234)
    driver.cuCtxPushCurrent(callers_context)
    for name in ("conv", "open attention"):
        check(*LAYERS[name](), target)

    model, feeds = single_node("Gather", random(5, 3), Fed(ints(1, 4)))
    compiled = tk.compile(model, target)
    with pytest.raises(tk.TensorkilnError, match="index 77"):
        compiled.run({"x1": ints(1, 77)})
    with ThreadPoolExecutor(1) as thread:
        assert_matches(thread.submit(compiled.run, feeds).result(), onnx_runtime(model, feeds))
    assert executable_of(compiled).time_calls(feeds).tolist() == [[250_000, 1]]
    with pytest.raises(tk.TensorkilnError, match="Stand-in has too little memory"):
        executable_of(compiled).device.driver.allocate(1 << 40)
    with pytest.raises(tk.TensorkilnError, match="is for sm_80, and Stand-in is sm_90"):
        tk.compile(model, "cuda -arch=sm_80").run(feeds)
    del compiled
    gc.collect()
    popped = ctypes.c_void_p()
    assert not driver.cuCtxPopCurrent(ctypes.byref(popped))
    assert popped.value == callers_context.value
    assert driver.cuCtxPopCurrent(ctypes.byref(popped)), "another context was left under it"
    print(target)
