"""Declares the part of NVIDIA's driver API that Python calls. A test checks it against cuda.h."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from tensorkiln.base.errors import DeviceError

_OLDEST_DRIVER = 12080
"""The first with every function that we call."""
_TOOLKIT = 13000
"""The version that compiles our kernels."""

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (c_void_p,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (c_void_p, c_char_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoD_v2": (c_uint64, c_uint64, c_size_t),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuStreamCreate": (c_void_p, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventElapsedTime_v2": (c_void_p, c_void_p, c_void_p),
    "cuGraphExecDestroy": (c_void_p,),
}
"""Each returns a `CUresult`. The names are the library's, for which cuda.h has macros."""


class Cu(IntEnum):
    """Holds the driver's constants, by their names in cuda.h."""

    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
    CUDA_ERROR_NOT_READY = 600
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CU_POINTER_ATTRIBUTE_CONTEXT = 1
    CU_STREAM_NON_BLOCKING = 1
    CU_EVENT_DEFAULT = 0
    CU_EVENT_DISABLE_TIMING = 2


@cache
def started_api() -> ctypes.CDLL:
    """Loads and starts the driver, or raises `DeviceError`."""
    try:
        api = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(
            "This machine has no NVIDIA driver, so it can compile for cuda but not run it."
        ) from None
    check_version(api, _OLDEST_DRIVER)
    for name, parameters in SIGNATURES.items():
        getattr(api, name).argtypes = parameters
    if result := api.cuInit(0):
        raise DeviceError(
            f"The NVIDIA driver finds no GPU that it can use: {error_name(api, result)}."
        )
    return api


def check_version(api: ctypes.CDLL, least: int = _TOOLKIT) -> None:
    version = c_int()
    if not api.cuDriverGetVersion(ctypes.byref(version)) and version.value < least:
        raise DeviceError(
            f"The NVIDIA driver is for CUDA {version.value // 1000}.{version.value % 1000 // 10}. "
            f"Install one for CUDA {_TOOLKIT // 1000} or later."
        )


def error_name(api: ctypes.CDLL, result: int) -> str:
    name = c_char_p()
    api.cuGetErrorName(result, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {result}"
