"""Packs elements of 1, 2 or 4 bits several to a byte, with the first in the lowest bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from tensorkiln.base.dtypes import BOOL, INT32, UINT8, Array, DType, dtype_of
from tensorkiln.ir.expr import Expr, bitcast, cast, from_index
from tensorkiln.ir.index import Index


def codes_per_byte(dtype: DType) -> int:
    """Counts the elements that share a byte in a model's constant. Most types give 1."""
    return 8 // dtype.bits if dtype.bits in (2, 4) else 1


def code_in_byte(read: Callable[[Index], Expr], position: Index, dtype: DType) -> Expr:
    """Gives the element at a position, from a function that reads the byte at an offset."""
    count = 8 // dtype.bits
    shift = from_index(position % count * dtype.bits, INT32)
    code = (cast(read(position // count), INT32) >> shift) & ((1 << dtype.bits) - 1)
    return as_code(code, dtype)


def as_code(field: Expr, dtype: DType) -> Expr:
    """Reinterprets an integer's low bits as `dtype`, which is `bool` for a single bit."""
    return cast(field, BOOL) if dtype is BOOL else bitcast(cast(field, UINT8), dtype)


def byte_of_codes(codes: Sequence[Expr]) -> Expr:
    """Joins the elements that share a byte."""
    bits = codes[0].dtype.bits
    as_byte = cast if codes[0].dtype is BOOL else bitcast
    fields = (as_byte(code, UINT8) & ((1 << bits) - 1) for code in codes)
    return reduce(or_, (field << bits * j for j, field in enumerate(fields)))


@dataclass(frozen=True)
class PackedArray:
    """Holds an array of sub-byte elements in row-major order, as ONNX stores it."""

    bytes: Array
    dtype: DType
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> PackedArray:
        dtype = dtype_of(array.dtype)
        count, codes = codes_per_byte(dtype), array.ravel().view(np.uint8)
        packed = np.zeros(-(-codes.size // count), np.uint8)
        for j in range(count):
            field = codes[j::count] & ((1 << dtype.bits) - 1)
            packed[: field.size] |= field << dtype.bits * j
        return cls(packed, dtype, array.shape)
