"""Defines the tensors that callers hand to a session in place of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.onnxruntime.element_types import code_of, stored_type, type_name


class OrtValue:
    """Holds a tensor in the host's memory, a list of them, or the None of an empty optional."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the array's memory, unless that is not dense."""
        check_on_host(device_type)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"An OrtValue is made from an array, not {type(array).__name__}.")
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same size, such as bfloat16."""
        dtype = stored_type(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise RuntimeError(f"An array of {data.dtype} cannot be read as {dtype}.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_on_host(device_type)
        return cls(np.zeros(shape, stored_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise RuntimeError("The OrtValue does not hold a tensor.")
        return self._content

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        tensor = self._content[0] if self.is_tensor_sequence() and self._content else self.numpy()
        return code_of(tensor.dtype.name)

    def data_type(self) -> str:
        tensor = f"tensor({type_name(self.element_type())})"
        return f"seq({tensor})" if self.is_tensor_sequence() else tensor

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites the elements with as many others of the same type."""
        own, new = self.numpy(), np.asarray(data)
        if (new.size, new.dtype) != (own.size, own.dtype):
            raise RuntimeError(
                f"The OrtValue holds {own.size} of {own.dtype}, not {new.size} of {new.dtype}."
            )
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def content_of(value: object) -> Any:
    """Returns what an `OrtValue` holds, and anything else as it is."""
    return value._content if isinstance(value, OrtValue) else value


def check_on_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"Tensorkiln takes and gives tensors on 'cpu', not on {device_type!r}.")
