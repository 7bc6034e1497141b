"""Defines the results that stay on a GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.base.dtypes import Array, DType
from tensorkiln.base.text import format_shape
from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda.events import RunEvents
from tensorkiln.runtime.devices.cuda.result_pool import BlockLease
from tensorkiln.runtime.devices.cuda_abi import LEGACY_STREAM, PER_THREAD_STREAM
from tensorkiln.runtime.devices.dlpack import DLDeviceType, capsule_of
from tensorkiln.runtime.devices.driver import check_process
from tensorkiln.runtime.memory import address_of

_NO_STREAM = -1
"""A borrower that orders its own work names this. It then stands for any stream."""


class QueuedRun(NamedTuple):
    """Identifies a run that the GPU may not have finished."""

    driver: CudaDriver
    events: RunEvents
    number: int
    stream: int


class CudaTensor:
    """Holds a result on a GPU. `from_dlpack` of torch or CuPy shares it, and NumPy copies it."""

    def __init__(
        self, lease: BlockLease, shape: tuple[int, ...], dtype: DType, run: QueuedRun
    ) -> None:
        self._lease, self._shape, self._dtype, self._run = lease, shape, dtype, run

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLDeviceType.CUDA.value, self._run.driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Lends the tensor, and puts `stream` behind the run that writes it. Nothing waits."""
        device, host = self.__dlpack_device__(), (DLDeviceType.CPU.value, 0)
        if dl_device == host and copy is not False:
            array = np.asarray(self)
            return capsule_of(array, address_of(array), self._shape, self._dtype, host, max_version)
        if copy or dl_device not in (None, device):
            raise BufferError("A result can be shared where it is, or be copied to the CPU.")
        run, block, stream = self._run, self._lease.block, stream or LEGACY_STREAM
        check_process(run.driver)
        if stream != _NO_STREAM and (stream != run.stream or stream == PER_THREAD_STREAM):
            run.events.put_behind(stream, run.number)
        block.note_use(stream)
        return capsule_of(self._lease, block.address, self._shape, self._dtype, device, max_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Waits for the run, and returns a copy on the host."""
        if copy is False:
            raise ValueError("A tensor on a GPU cannot become an array without a copy.")
        array, run = np.empty(self._shape, self.dtype), self._run
        check_process(run.driver)
        run.events.wait_for(run.number)
        if math.prod(self._shape):
            run.driver.download(address_of(array), self._lease.block.address, array.nbytes)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A tensor on a GPU cannot be pickled. Copy it with `numpy.asarray` first.")

    def __repr__(self) -> str:
        described = f"{self._dtype.name}{format_shape(self._shape)}"
        return f"<tensorkiln tensor {described} on GPU {self._run.driver.ordinal}>"
