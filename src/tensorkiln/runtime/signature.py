"""Checks a caller's inputs against those that a model declares."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError
from tensorkiln.base.text import format_shape, quote_all
from tensorkiln.runtime.manifest import TensorSpec


class Signature:
    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = [(spec, DTYPES[spec.dtype].numpy) for spec in inputs]
        self._names = {spec.name for spec in inputs}

    def bind(self, feeds: Mapping[str, Any]) -> tuple[list[Array], dict[str, int]]:
        """The inputs in order, as dense, aligned, native arrays; and the size of each symbol."""
        self.check_names(feeds)
        arrays = []
        sizes: dict[str, int] = {}
        for spec, dtype in self._inputs:
            array = feeds[spec.name]
            if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.carray:
                array = conform(spec, dtype, array)
            if array.shape != spec.shape:
                self.bind_shape(spec, array.shape, sizes)
            arrays.append(array)
        return arrays, sizes

    def bind_shape(self, spec: TensorSpec, shape: Sequence[int], sizes: dict[str, int]) -> None:
        """Checks one input's shape, and adds the symbols that it is the first to fix to `sizes`."""
        if len(shape) != len(spec.shape):
            raise _wrong_shape(spec, shape)
        for expected, size in zip(spec.shape, shape, strict=True):
            if isinstance(expected, int):
                if size != expected:
                    raise _wrong_shape(spec, shape)
            elif sizes.setdefault(expected, size) != size:
                first = next(other for other, _ in self._inputs if expected in other.shape)
                reason = f", where {expected} is {sizes[expected]} in input {first.name!r}"
                raise _wrong_shape(spec, shape, reason)

    def check_names(self, feeds: Mapping[str, Any]) -> None:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(
                f"Inputs are given as a dict from name to array, not as {type(feeds).__name__}. "
                f"{self._expected()}"
            )
        if feeds.keys() != self._names:
            raise self._wrong_names(feeds)

    def check_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._names]:
            raise InputError(f"The model has no input {quote_all(unknown)}. {self._expected()}")

    def _wrong_names(self, feeds: Mapping[str, Any]) -> InputError:
        self.check_known(feeds)
        missing = [spec.name for spec, _ in self._inputs if spec.name not in feeds]
        return InputError(f"No value was given for {quote_all(missing)}. {self._expected()}")

    def _expected(self) -> str:
        inputs = ", ".join(
            f"{spec.name!r} ({spec.dtype} {format_shape(spec.shape)})" for spec, _ in self._inputs
        )
        return f"The model takes {inputs or 'no inputs'}."


def conform(spec: TensorSpec, dtype: np.dtype[Any], value: object) -> Array:
    """Changes how a value is stored if it must, but never its type."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Input {spec.name!r} is not an array: {error}") from None
    if array.dtype != dtype and array.dtype != dtype.newbyteorder():
        found = type(value).__name__ if array.dtype == object else array.dtype.name
        raise InputError(
            f"Input {spec.name!r} has type {found}, but the model expects {spec.dtype}."
        )
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.astype(dtype, order="C")


def _wrong_shape(spec: TensorSpec, shape: Sequence[int], reason: str = "") -> InputError:
    return InputError(
        f"Input {spec.name!r} has shape {format_shape(shape)}, "
        f"but the model expects {format_shape(spec.shape)}{reason}."
    )
