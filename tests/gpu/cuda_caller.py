"""Stands in for torch or CuPy: a library with its own tensors and streams on the GPU."""

import ctypes
from contextlib import contextmanager

import numpy as np

from tensorkiln.base.dtypes import dtype_of
from tensorkiln.runtime.devices import dlpack
from tensorkiln.runtime.devices.cuda.driver import primary_driver

LEGACY = 1
handle = ctypes.c_uint64


def call(driver, name, *arguments):
    with driver.current() as api:
        driver.check(getattr(api, name)(*arguments))


def make(driver, name, *arguments):
    with driver.current() as api:
        return driver.made(getattr(api, name), *arguments)


class CallerStream:
    """It does not wait for the legacy stream, as none of torch's side streams does."""

    def __init__(self):
        self.driver = primary_driver(0)
        self.handle = make(self.driver, "cuStreamCreate", 1)

    def __cuda_stream__(self):
        return 0, self.handle

    def finish(self):
        call(self.driver, "cuStreamSynchronize", self.handle)

    def destroy(self):
        call(self.driver, "cuStreamDestroy_v2", self.handle)


class CallerMemory:
    def __init__(self, driver, size):
        self.address = driver.allocate_unfilled(size + 64)
        driver.release_with(self, lambda address=self.address: driver.free(address))


class CallerTensor:
    """Has nothing but DLPack's two methods. Its contents arrive by a copy that `stream` queues."""

    def __init__(self, array, stream=LEGACY, offset=0, driver=None, source=None):
        """With `source`, it is instead a copy of the memory at that address on the GPU."""
        self.driver = driver = driver or primary_driver(0)
        self.array, self.stream, self.asked = array.copy(), stream, []
        self.memory = CallerMemory(driver, array.nbytes)
        self.address = self.memory.address + offset
        copy = "cuMemcpyDtoDAsync_v2" if source else "cuMemcpyHtoDAsync_v2"
        words = self.address, source or self.array.ctypes.data, array.nbytes, stream
        call(driver, copy, *map(handle, words))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.asked.append(stream)
        if (stream or LEGACY) != self.stream:
            event = make(self.driver, "cuEventCreate", 2)
            call(self.driver, "cuEventRecord", event, self.stream)
            call(self.driver, "cuStreamWaitEvent", stream or LEGACY, event, 0)
            call(self.driver, "cuEventDestroy_v2", event)
        shape, dtype = self.array.shape, dtype_of(self.array.dtype)
        return dlpack.capsule_of(self.memory, self.address, shape, dtype, (2, 0), max_version)

    def read(self):
        """Waits for this tensor's own stream, and for no other."""
        array = np.empty_like(self.array)
        words = array.ctypes.data, self.address, array.nbytes, self.stream
        call(self.driver, "cuMemcpyDtoHAsync_v2", *map(handle, words))
        call(self.driver, "cuStreamSynchronize", self.stream)
        return array


def on_gpu(feeds, **options):
    return {name: CallerTensor(array, **options) for name, array in feeds.items()}


def consume(result, stream=LEGACY):
    """Queues a copy of a result, and gives the result back at once, as a library may."""
    borrowed = dlpack.BorrowedTensor("result", result, stream)
    like = np.empty(borrowed.shape, borrowed.dtype.numpy)
    return CallerTensor(like, stream, source=borrowed.address)


def address_of(result):
    return dlpack.BorrowedTensor("result", result, LEGACY).address


@contextmanager
def counting(hooks):
    """Gives a dict, which afterwards has those counts of the stand-in that grew in the block."""
    names = "graph launches", "kernel launches", "copies", "synchronisations", "kernels run"
    names += "cuMemAlloc", "cuMemFree", "cuStreamBeginCapture", "cuCtxRecordEvent"
    before, grown = {name: hooks.count(name) for name in names}, {}
    yield grown
    grown |= {name: n for name in names if (n := hooks.count(name) - before[name])}
