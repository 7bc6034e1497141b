"""Calls a CUDA driver with nothing of the product between, to test the stand-in itself."""

import ctypes
from functools import cache

import numpy as np
import pytest

from tensorkiln.targets.gpu.codegen.nvrtc import compile_cuda
from tests.support import cuda_stand_in

PRELUDE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef long long i64;
#define KERNEL extern "C" __global__ void kernel
#define T threadIdx.x
#define SHARED_ADDRESS(pointer) (u32)__cvta_generic_to_shared(pointer)
"""


class DriverError(Exception):
    """Its text is the error's name, and then what the stand-in says of it."""


@cache
def ptx_of(source):
    return compile_cuda(PRELUDE + source, "sm_80").ptx


def words(*values):
    return (ctypes.c_uint64 * len(values))(*values)


def parameters(*values):
    """A kernel's array of pointers to its parameters."""
    stored = words(*values)
    pointers = words(*(ctypes.addressof(stored) + 8 * j for j in range(len(values))))
    pointers.stored = stored
    return pointers


class BareDriver:
    """Each `cu` attribute is that function, which takes every integer as a word."""

    def __init__(self, library, hooks=None):
        self.library, self.hooks = library, hooks

    def __getattr__(self, name):
        function = getattr(self.library, name)

        def checked(*arguments):
            if code := function(*map(self._as_argument, arguments)):
                text = ctypes.c_char_p()
                self.library.cuGetErrorName(code, ctypes.byref(text))
                raise DriverError(f"{text.value.decode()} {self.hooks and self.hooks.last_fault()}")

        return checked

    @staticmethod
    def _as_argument(value):
        value = value.ctypes.data if isinstance(value, np.ndarray) else value
        return ctypes.c_uint64(value) if isinstance(value, int) else value

    def make(self, name, *arguments):
        """Calls a function whose first parameter is its result."""
        result = words(0)
        getattr(self, name)(result, *arguments)
        return result[0]

    def upload(self, array):
        address = self.make("cuMemAlloc_v2", array.nbytes)
        self.cuMemcpyHtoD_v2(address, np.ascontiguousarray(array), array.nbytes)
        self.cuCtxSynchronize()
        return address

    def download(self, address, like):
        array = np.empty(like.shape, like.dtype)
        self.cuMemcpyDtoH_v2(array, address, array.nbytes)
        return array

    def load(self, ptx):
        return self.make(
            "cuModuleGetFunction", self.make("cuModuleLoadData", ptx.encode()), b"kernel"
        )

    def launch(self, function, *values, blocks=1, threads=32, shared=0, stream=0):
        sizes = blocks, 1, 1, threads, 1, 1, shared
        self.cuLaunchKernel(function, *sizes, stream, parameters(*values), 0)

    def run(self, source, *arguments, **sizes):
        """Runs `KERNEL` on arrays and integers, and gives the first array as it is afterwards."""
        values = [self.upload(x) if isinstance(x, np.ndarray) else x for x in arguments]
        self.launch(self.load(ptx_of(source)), *values, **sizes)
        return self.download(values[0], arguments[0])


def _in_a_new_context(driver):
    driver.cuInit(0)
    context = driver.make("cuCtxCreate_v4", 0, 0, 0)
    yield driver
    driver.cuCtxDestroy_v2(context)


def _private_stand_in():
    hooks = cuda_stand_in.Hooks(cuda_stand_in.library_folder() / cuda_stand_in.PRIVATE_DRIVER)
    return BareDriver(hooks.library, hooks)


def pytest_generate_tests(metafunc):
    if "any_driver" in metafunc.fixturenames:
        option = metafunc.config.getoption
        has_gpu = "cuda" in (option("target") or ()) and not option("cuda_stand_in")
        metafunc.parametrize("any_driver", ["stand-in", *["hardware"] * has_gpu], indirect=True)


@pytest.fixture
def stand_in_driver():
    yield from _in_a_new_context(_private_stand_in())


@pytest.fixture
def any_driver(request):
    """The stand-in, and with `--target cuda` the GPU, which then checks what we expect of it."""
    is_gpu = request.param == "hardware"
    driver = BareDriver(ctypes.CDLL(cuda_stand_in.DRIVER)) if is_gpu else _private_stand_in()
    yield from _in_a_new_context(driver)
