"""Our side of the race on a GPU: `python -m benchmarks.gpu_tensorkiln compile|time CASE NAME`."""

import ctypes
import sys
import time

import numpy as np

import tensorkiln as tk
from benchmarks.gpu_cases import Case, error_of, median_milliseconds, record, wait_for_turn
from tensorkiln.base.dtypes import dtype_of
from tensorkiln.runtime.devices import dlpack
from tensorkiln.runtime.model import executable_of

TARGETS = {"own": "cuda", "libraries": "cuda -libs=cudnn,cublas"}
LEGACY_STREAM, FIRST_GPU = 1, (2, 0)
SLOWEST_SHOWN = 8


class Gpu:
    """The primary context, with no torch, so that a rehearsal takes the same path."""

    def __init__(self):
        self.driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), 0)
        self.call("cuCtxSetCurrent", context.value)

    def call(self, name, *words):
        if code := getattr(self.driver, name)(*map(ctypes.c_uint64, words)):
            raise RuntimeError(f"{name} gave error {code}")

    def synchronise(self):
        self.call("cuCtxSynchronize")

    def download(self, result):
        tensor = dlpack.BorrowedTensor("result", result, LEGACY_STREAM)
        array = np.empty(tensor.shape, tensor.dtype.numpy)
        self.call("cuMemcpyDtoH_v2", array.ctypes.data, tensor.address, array.nbytes)
        return array


class ResidentTensor:
    def __init__(self, gpu, array):
        address = ctypes.c_uint64()
        gpu.call("cuMemAlloc_v2", ctypes.addressof(address), array.nbytes)
        gpu.call("cuMemcpyHtoD_v2", address.value, array.ctypes.data, array.nbytes)
        gpu.synchronise()
        self.address, self.shape, self.dtype = address.value, array.shape, dtype_of(array.dtype)

    def __dlpack_device__(self):
        return FIRST_GPU

    def __dlpack__(self, *, stream=None, max_version=None):
        return dlpack.capsule_of(self, self.address, self.shape, self.dtype, FIRST_GPU, max_version)


def compile_and_check(case, name):
    target, start = TARGETS[name] + " -precision=fast" * (case.precision == "fast"), time.time()
    model = tk.compile(case.exported.path(".onnx"), target)
    record(case, name, compile_seconds=time.time() - start)
    model.save(case.path(f".{name}.tkm"))
    (result,) = model.run(dict(np.load(case.exported.path(".feeds.npz"))))
    record(case, name, error=error_of(result, np.load(case.exported.path(".expected.npy"))))


def print_slowest_kernels(model, feeds):
    executable = executable_of(model)
    nanoseconds = executable.time_calls(feeds)[:, 0]
    by_kernel = {}
    for call, taken in zip(executable.manifest.calls, nanoseconds, strict=True):
        by_kernel.setdefault((call.kernel, " ".join(call.operators)), []).append(taken / 1e3)
    slowest = sorted(by_kernel.items(), key=lambda item: -sum(item[1]))[:SLOWEST_SHOWN]
    for (kernel, operators), times in slowest:
        print(f"{sum(times):9.1f} us in {len(times):3} calls of {kernel}: {operators}")


def time_on_resident_tensors(case, name):
    gpu, model = Gpu(), tk.load(case.path(f".{name}.tkm"))
    feeds = dict(np.load(case.exported.path(".feeds.npz")))
    resident = {key: ResidentTensor(gpu, array) for key, array in feeds.items()}
    model.run(resident)
    gpu.synchronise()
    wait_for_turn()
    milliseconds = median_milliseconds(lambda: model.run(resident), gpu.synchronise)
    # By now a run replays a graph, which the first check did not cover.
    result, expected = model.run(resident)[0], np.load(case.exported.path(".expected.npy"))
    record(case, name, milliseconds=milliseconds, error=error_of(gpu.download(result), expected))
    print_slowest_kernels(model, feeds)


if __name__ == "__main__":
    action = {"compile": compile_and_check, "time": time_on_resident_tensors}[sys.argv[1]]
    action(Case.parse(sys.argv[2]), sys.argv[3])
