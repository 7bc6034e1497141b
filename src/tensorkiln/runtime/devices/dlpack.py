"""Reads and makes the capsules of DLPack, through which libraries lend each other tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array, DType
from tensorkiln.base.errors import InputError


class DLDeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    CUDA_MANAGED = 13


DEVICES_READ_IN_PLACE = frozenset({"cuda"})
"""The kinds of target whose packages take tensors that are on their device."""

_ON_HOST = frozenset({DLDeviceType.CPU, DLDeviceType.CUDA_HOST})
_ON_GPU = frozenset({DLDeviceType.CUDA, DLDeviceType.CUDA_MANAGED})
_VERSION = (1, 1)
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

TYPE_CODES = {
    **{f"int{bits}": 0 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 1 for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 2 for bits in (16, 32, 64)},
    "bfloat16": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
"""DLPack packs the narrower types, to which we give a byte each."""
_TYPES = {(code, 8 * DTYPES[name].size, 1): DTYPES[name] for name, code in TYPE_CODES.items()}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> DLTensor:
    name = _name_of(capsule)
    if name == b"dltensor":  # The older structure starts with its tensor.
        return DLTensor.from_address(_pointer_in(capsule, name))
    managed = DLManagedTensorVersioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise BufferError(f"it is of version {managed.major}")
    tensor: DLTensor = managed.dl_tensor
    return tensor


def _device_type(value: Any) -> int | None:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        return int(value.__dlpack_device__()[0])
    except (BufferError, TypeError, ValueError, RuntimeError):  # It may still have `__array__`.
        return None


def is_on_device(value: object) -> bool:
    """Says whether it is a tensor on a device that some target reads in place."""
    return _device_type(value) in _ON_GPU


def is_on_host(value: object) -> bool:
    """Says whether it is a tensor in the host's memory, of another library than NumPy."""
    return _device_type(value) in _ON_HOST


def shape_of(value: Any) -> tuple[int, ...]:
    """Returns the shape of anything that a model takes, without copying a tensor."""
    if hasattr(value, "shape") or _device_type(value) is None:
        return tuple(np.shape(value))
    return BorrowedTensor("", value).shape


class BorrowedTensor:
    """Describes another library's tensor, and keeps its memory from being freed.

    The capsule is never marked as used, so its own destructor gives the tensor back.
    """

    __slots__ = ("_capsule", "address", "device_id", "dtype", "shape", "strides")

    def __init__(self, name: str, value: Any, stream: int | None = None) -> None:
        """Borrows an input. Its owner orders `stream` after the work that writes it."""
        try:
            try:
                self._capsule = value.__dlpack__(stream=stream, max_version=_VERSION)
            except TypeError:
                self._capsule = value.__dlpack__(stream=stream)
            tensor = _tensor_in(self._capsule)
        except (AttributeError, BufferError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"Input {name!r} cannot be read through DLPack: {error}") from None
        kind = tensor.code, tensor.bits, tensor.lanes
        if kind not in _TYPES:
            raise InputError(
                f"Input {name!r} has a type that no model takes: DLPack's code {kind[0]}, with "
                f"{kind[1]} bits and {kind[2]} lanes."
            )
        self.dtype = _TYPES[kind]
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.device_id: int = tensor.device_id
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.ndim])
        self.strides: list[int] | None = tensor.strides[: tensor.ndim] if tensor.strides else None
        """In elements. None means dense."""

    @property
    def is_dense(self) -> bool:
        dense = 1
        for size, stride in zip(self.shape[::-1], (self.strides or ())[::-1], strict=False):
            if size != 1 and stride != dense:
                return 0 in self.shape
            dense *= size
        return True

    def host_array(self) -> Array:
        """Returns a view of a tensor that is in the host's memory."""
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype.numpy)
        view = _ArrayInterface(self, self.address, self.shape, self.dtype, self.strides)
        return np.asarray(view).view(self.dtype.numpy)


class _ArrayInterface:
    """Shows memory to NumPy as unsigned integers, and keeps its owner alive."""

    def __init__(
        self,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: DType,
        strides: Sequence[int] | None = None,
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"<u{dtype.size}",
            "shape": shape,
            "strides": tuple(dtype.size * step for step in strides) if strides else None,
        }


def capsule_of(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    dtype: DType,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
) -> Any:
    """Lends dense memory on any device. `owner` lives until the borrower is done.

    NumPy makes the capsule, without reading the memory, and its device and type are then changed.
    A deleter in Python would not be safe during an exception, or as the interpreter exits.
    """
    if dtype.name not in TYPE_CODES:
        raise BufferError(f"DLPack has no type for {dtype.name} with a byte for each element.")
    options: dict[str, Any] = {"max_version": max_version} if _NUMPY_HAS_VERSIONS else {}
    capsule = np.asarray(_ArrayInterface(owner, address, shape, dtype)).__dlpack__(**options)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = TYPE_CODES[dtype.name]
    return capsule
