"""Finds the stream and the CUDA context that a caller wants a run to use."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import byref, c_uint64
from numbers import Integral
from typing import Any

from tensorkiln.base.errors import InputError
from tensorkiln.runtime.devices.cuda.api import Cu, started_api
from tensorkiln.runtime.devices.cuda.driver import CudaDriver, driver_in, primary_driver
from tensorkiln.runtime.devices.cuda_abi import LEGACY_STREAM
from tensorkiln.runtime.devices.dlpack import BorrowedTensor


def stream_handle(stream: Any) -> int:
    """Returns the `CUstream` for a number, or for a stream of torch, CuPy or cuda.core."""
    handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    if isinstance(handle, bool) or not isinstance(handle, Integral) or not 0 <= int(handle) < 2**63:
        raise InputError(
            "stream takes the handle of a CUDA stream, or an object with __cuda_stream__, "
            f"not {stream!r}."
        )
    return int(handle) or LEGACY_STREAM


def driver_for_tensors(tensors: Mapping[str, BorrowedTensor]) -> CudaDriver:
    """Returns the driver for the context that owns the inputs on a GPU, or else the current one.

    Memory from a pool has no owner, and any context on its GPU can use it.
    """
    api, found = started_api(), c_uint64()
    ordinals: dict[int, str] = {}
    owners: dict[int, str] = {}
    for name, tensor in tensors.items():
        ordinals.setdefault(tensor.device_id, name)
        key, address = Cu.CU_POINTER_ATTRIBUTE_CONTEXT, tensor.address
        if address and not api.cuPointerGetAttribute(byref(found), key, address) and found.value:
            owners.setdefault(found.value, name)
    for places, what in ((ordinals, "on different GPUs"), (owners, "in different CUDA contexts")):
        if len(places) > 1:
            first, second, *_ = places.values()
            raise InputError(
                f"Inputs {first!r} and {second!r} are {what}. Copy one to the other's."
            )
    context = next(iter(owners), None)
    if context is None and not api.cuCtxGetCurrent(byref(found)):
        context = found.value
    ordinal = next(iter(ordinals), None)
    if context and ordinal in (None, (driver := driver_in(context)).ordinal):
        return driver
    return primary_driver(ordinal or 0)
