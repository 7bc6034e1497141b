"""Drives the product's CUDA runtime on the stand-in. As a script, this is that process."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorkiln as tk
from tensorkiln.runtime.devices.driver import driver_for
from tensorkiln.runtime.model import executable_of
from tests.gpu.layers import LAYERS
from tests.support.cuda_stand_in import Hooks, run_on_stand_in
from tests.support.models import Fed, assert_matches, check, ints, onnx_runtime, random, single_node
from tests.support.tools import needs_cuda_stand_in


@needs_cuda_stand_in
@pytest.mark.gate
def test_the_runtime_drives_a_stand_in_for_the_driver():
    assert run_on_stand_in("-m", "tests.gpu.test_stand_in_runtime") == "cuda -arch=sm_90\n"


def main():
    hooks, target = Hooks(), tk.Target("cuda")
    tk.compile(single_node("Neg", Fed(random(3)))[0], target)
    assert not hooks.count("cuInit"), "a fork after this could not use CUDA"

    driver, callers_context = hooks.library, ctypes.c_void_p()
    assert not driver.cuInit(0)
    assert not driver.cuCtxCreate_v4(ctypes.byref(callers_context), None, 0, 0)
    for name in ("conv", "open attention"):
        check(*LAYERS[name](), target)

    model, feeds = single_node("Gather", random(5, 3), Fed(ints(1, 4)))
    compiled, expected = tk.compile(model, target), onnx_runtime(model, feeds)
    with pytest.raises(tk.TensorkilnError, match="index 77"):
        compiled.run({"x1": ints(1, 77)})
    with ThreadPoolExecutor(1) as thread:
        assert_matches(thread.submit(compiled.run, feeds).result(), expected)
    ((nanoseconds, calls),) = executable_of(compiled).time_calls(feeds).tolist()
    assert nanoseconds > 0 and calls == 1
    with pytest.raises(tk.TensorkilnError, match="Stand-in has too little memory"):
        driver_for(target.to_json()).allocate(1 << 40)
    assert_matches(tk.compile(model, "cuda -arch=sm_80").run(feeds), expected)
    with pytest.raises(tk.TensorkilnError, match="is for sm_100, and Stand-in is sm_90"):
        tk.compile(model, "cuda -arch=sm_100").run(feeds)
    del compiled
    gc.collect()
    popped = ctypes.c_void_p()
    assert not driver.cuCtxPopCurrent_v2(ctypes.byref(popped))
    assert popped.value == callers_context.value
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(popped)), "another context was left under it"
    assert not hooks.count("faults"), hooks.last_fault()
    print(target)


if __name__ == "__main__":
    main()
