"""Shows a tensor's memory to NumPy and an array's to torch, without copies."""

import ml_dtypes
import numpy as np
import torch

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import UnsupportedError

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_NAMES_THAT_NUMPY_LACKS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_BORROWED_TYPES = {
    np.dtype(getattr(ml_dtypes, name)): getattr(torch, name) for name in _NAMES_THAT_NUMPY_LACKS
}
_NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES} | {
    theirs: ours for ours, theirs in _BORROWED_TYPES.items()
}


def check_crosses(tensor: torch.Tensor) -> None:
    """Refuses a tensor that cannot be an input, a weight or an output."""
    if tensor.dtype not in _NUMPY_TYPES or tensor.layout != torch.strided:
        what = tensor.layout if tensor.dtype in _NUMPY_TYPES else tensor.dtype
        raise UnsupportedError(f"Tensorkiln neither takes nor gives tensors of {what}.")


class _LentMemory:
    """Describes a tensor's elements to NumPy, and keeps them alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, size = tensor, tensor.itemsize
        is_dense = tensor.is_contiguous()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.const_data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": None if is_dense else tuple(size * step for step in tensor.stride()),
        }


def as_array(tensor: torch.Tensor) -> Array:
    """Returns a read-only view, or a copy of a tensor that is on a device.

    `Tensor.numpy` would count as a write to a watched weight, and forbid resizing ever after.
    """
    dtype = _NUMPY_TYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return np.asarray(_LentMemory(tensor.cpu().resolve_neg())).view(dtype)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype in _BORROWED_TYPES:
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(_BORROWED_TYPES[array.dtype])
    return torch.from_numpy(array)
