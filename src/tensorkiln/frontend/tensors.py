"""Converts ONNX element types and tensors to ours."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.base.dtypes import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    Array,
    DType,
)
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.external_data import ExternalData
from tensorkiln.frontend.limits import check_size
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.onnx_core import SparseTensorProto, TensorProto, TypeProto
from tensorkiln.ir.sub_byte import PackedArray, codes_per_byte

_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float4_e2m1fn": "float4e2m1",
}
ONNX_CODES: dict[DType, int] = {
    dtype: TensorProto.DataType.Value(_ONNX_NAMES.get(name, name).replace("_", "").upper())
    for name, dtype in DTYPES.items()
}
_BY_CODE = {code: dtype for dtype, code in ONNX_CODES.items()}
_FIELDS = {
    FLOAT32: ("float_data", FLOAT32),
    FLOAT64: ("double_data", FLOAT64),
    INT64: ("int64_data", INT64),
    UINT32: ("uint64_data", UINT64),
    UINT64: ("uint64_data", UINT64),
}
"""The field for the elements of a tensor without raw data, and their type there, if not int32."""


def onnx_type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower()


def element_type(code: int) -> DType:
    if code in _BY_CODE:
        return _BY_CODE[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    raise UnsupportedError(f"the element type {onnx_type_name(code)} is not supported")


def float_type(code: int, what: str) -> DType:
    """Returns the type with this ONNX code, which must be a float that operators compute in."""
    dtype = element_type(code)
    if not dtype.is_float or dtype.bits < 16:
        raise ModelError(f"{what} must be a float type of 16 bits or more, not {dtype}")
    return dtype


def tensor_type(code: int, shape: Sequence[int | str | None]) -> TypeProto:
    """Describes a tensor by its ONNX code and its dimensions: sizes, names, or None if unknown."""
    described = TypeProto()
    described.tensor_type.elem_type = code
    described.tensor_type.shape.SetInParent()  # A scalar has a shape too.
    for extent in shape:
        dimension = described.tensor_type.shape.dim.add()
        if isinstance(extent, int):
            dimension.dim_value = extent
        elif extent is not None:
            dimension.dim_param = extent
    return described


def read_tensor(tensor: TensorProto | SparseTensorProto, files: ExternalData) -> Array:
    """Returns the tensor's elements, perhaps read-only or mapped."""
    return unpacked(read_stored(tensor, files))


def read_stored(
    tensor: TensorProto | SparseTensorProto, files: ExternalData, raw: memoryview | None = None
) -> Array | PackedArray:
    """Reads a tensor, leaving elements that share bytes so. `raw` stands in for its `raw_data`."""
    if isinstance(tensor, SparseTensorProto):
        return _read_sparse(tensor, files)
    dtype = element_type(tensor.data_type)
    shape = _checked_shape(tensor.dims, dtype)
    count = math.prod(shape)
    is_packed = 1 < dtype.bits < 8
    size = -(-count * dtype.bits // 8) if is_packed else count * dtype.size

    def check_amount(found: int, needed: int, unit: str) -> None:
        if found != needed:
            raise ModelError(f"it has {found} {unit}, but {dtype}{list(shape)} needs {needed}")

    if tensor.data_location == TensorProto.EXTERNAL:
        fields = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        raw = files.read(fields, size)
    elif raw is not None or tensor.HasField("raw_data"):
        raw = memoryview(tensor.raw_data) if raw is None else raw
        check_amount(len(raw), size, "bytes")
    else:
        field, storage = _FIELDS.get(dtype, ("int32_data", INT32))
        elements = getattr(tensor, field)
        # The field holds the codes of narrow types, packed into bytes if they fill those.
        is_packed = is_packed and 8 % dtype.bits == 0
        check_amount(len(elements), size if is_packed else count, "elements")
        stored: Array = np.array(elements, storage.numpy)
        if not dtype.is_narrow:
            return np.asarray(stored.reshape(shape), dtype.numpy)
        raw = (stored & ((1 << (8 if is_packed else dtype.bits)) - 1)).astype(f"u{dtype.size}").data
    if is_packed and codes_per_byte(dtype) > 1:
        return PackedArray(np.frombuffer(raw, np.uint8), dtype, shape)
    if is_packed:
        return _unpacked(np.frombuffer(raw, np.uint8), dtype)[:count].reshape(shape)
    if dtype.kind == "bool":
        return np.frombuffer(raw, np.uint8).reshape(shape).astype(bool)  # Kernels need 0 or 1.
    return np.frombuffer(raw, dtype.numpy).reshape(shape)


def unpacked(stored: Array | PackedArray) -> Array:
    """Gives each element a byte or more of its own."""
    if not isinstance(stored, PackedArray):
        return stored
    return _unpacked(stored.bytes, stored.dtype)[: math.prod(stored.shape)].reshape(stored.shape)


def _unpacked(data: Array, dtype: DType) -> Array:
    """Returns a byte for each element of a stream of bits, whose lowest come first."""
    group = math.lcm(dtype.bits, 8) // 8
    rows = np.pad(data, (0, -data.size % group)).reshape(-1, group)
    codes = np.empty((len(rows), 8 * group // dtype.bits), np.uint8)
    for column in range(codes.shape[1]):
        byte, skipped = divmod(column * dtype.bits, 8)
        code = rows[:, byte] >> skipped
        if skipped + dtype.bits > 8:
            code |= rows[:, byte + 1] << (8 - skipped)
        codes[:, column] = code & ((1 << dtype.bits) - 1)
    return codes.ravel().view(dtype.numpy)


def _checked_shape(dims: Sequence[int], dtype: DType) -> tuple[int, ...]:
    shape = tuple(dims)
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape {list(shape)} has a negative dimension")
    check_size(shape, dtype)
    return shape


def _read_sparse(tensor: SparseTensorProto, files: ExternalData) -> Array:
    values, indices = read_tensor(tensor.values, files), read_tensor(tensor.indices, files)
    shape = _checked_shape(tensor.dims, element_type(tensor.values.data_type))
    forms = (values.shape, (values.size, len(shape)))
    if values.ndim != 1 or indices.dtype != INT64.numpy or indices.shape not in forms:
        raise ModelError(
            f"its indices {indices.dtype}{list(indices.shape)} do not place values "
            f"{list(values.shape)} in the shape {list(shape)}"
        )
    extents = (math.prod(shape),) if indices.ndim == 1 else shape
    coordinates = indices.reshape(values.size, len(extents))
    if ((coordinates < 0) | (coordinates >= np.array(extents))).any():
        raise ModelError(f"it has an index outside its shape {list(shape)}")
    try:
        dense = np.zeros(extents, values.dtype)
    except MemoryError:
        raise UnsupportedError(
            f"there is no memory to make its shape {list(shape)} dense"
        ) from None
    dense[tuple(coordinates.T)] = values
    return dense.reshape(shape)
