"""Checks a caller's inputs against those that a model declares."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError, SignatureError
from tensorkiln.base.text import format_shape, list_some, quote_all
from tensorkiln.runtime.manifest import TensorSpec

InputShapes: TypeAlias = Mapping[str, Sequence[int | None]]
"""Shapes that a user gives, by the input's name. None leaves a size open."""

_PLAIN_PYTHON = (list, tuple, bool, int, float)


class Signature:
    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = [(spec, DTYPES[spec.dtype].numpy) for spec in inputs]
        self._names = {spec.name for spec in inputs}
        self._defaults = {
            spec.name: np.frombuffer(spec.default.content, dtype).reshape(spec.default.shape)
            for spec, dtype in self._inputs
            if spec.default
        }

    def bind(
        self,
        feeds: Mapping[str, Any],
        known: Mapping[str, int] | None = None,
        convert: Callable[[TensorSpec, np.dtype[Any], object], Any] | None = None,
    ) -> tuple[list[Array], dict[str, int]]:
        """Returns the inputs in order, as dense, aligned, native arrays, and each symbol's size.

        `known` has the sizes of any symbols that something else has fixed. `convert` replaces
        `conform`, for a device that takes other tensors too.
        """
        self.check_names(feeds)
        arrays = []
        sizes = dict(known) if known else {}
        for spec, dtype in self._inputs:
            array = feeds[spec.name] if spec.name in feeds else self._defaults[spec.name]
            if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.carray:
                array = (convert or conform)(spec, dtype, array)
            if array.shape != spec.shape:
                self.bind_shape(spec, array.shape, sizes)
            arrays.append(array)
        return arrays, sizes

    def bind_shape(
        self, spec: TensorSpec, shape: Sequence[int | None], sizes: dict[str, int]
    ) -> None:
        """Checks one input's shape, and adds the symbols that it is the first to fix to `sizes`."""
        if len(shape) != len(spec.shape):
            raise _wrong_shape(spec, shape)
        for expected, size in zip(spec.shape, shape, strict=True):
            if size is None:
                continue
            if isinstance(expected, int):
                if size != expected:
                    raise _wrong_shape(spec, shape)
            elif sizes.setdefault(expected, size) != size:
                first = next(other for other, _ in self._inputs if expected in other.shape)
                name = first.as_declared().shape[first.shape.index(expected)]
                reason = f", where {name} is {sizes[expected]} in input {first.name!r}"
                raise _wrong_shape(spec, shape, reason)

    def check_names(self, feeds: Mapping[str, Any], ignoring: Container[str] = ()) -> None:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise SignatureError(
                f"Inputs are given as a dict from name to array, not as {type(feeds).__name__}. "
                f"{self._expected()}"
            )
        if feeds.keys() != self._names:
            self.check_known(name for name in feeds if name not in ignoring)
            left_out = (spec.name for spec, _ in self._inputs if spec.name not in feeds)
            if missing := [name for name in left_out if name not in self._defaults]:
                raise SignatureError(
                    f"No value was given for {quote_all(missing)}. {self._expected()}"
                )

    def check_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._names]:
            raise SignatureError(f"The model has no input {quote_all(unknown)}. {self._expected()}")

    def _expected(self) -> str:
        specs = (spec.as_declared() for spec, _ in self._inputs)
        inputs = list_some((f"{x.name!r} ({x.dtype} {format_shape(x.shape)})" for x in specs), 6)
        return f"The model takes {inputs or 'no inputs'}."


def fits(one: Sequence[int | str | None], other: Sequence[int | str | None]) -> bool:
    """Tells whether two shapes agree in rank, and wherever both have a number."""
    pairs = zip(one, other, strict=False)
    clashes = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(one) == len(other) and not any(clashes)


def conform(spec: TensorSpec, dtype: np.dtype[Any], value: object) -> Array:
    """Returns a value as a dense, aligned, native array, but never casts one that has a type."""
    try:
        array = np.asarray(value)
    except TypeError as error:
        array = _borrowed(spec, value, f"is not an array: {error}")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Input {spec.name!r} is not an array: {error}") from None
    if array.dtype == object and hasattr(value, "__dlpack__") and array is not value:
        array = _borrowed(spec, value, "is on a device that no target reads from.")
    if type(value) in _PLAIN_PYTHON and array.dtype.kind in "biuf":
        return _converted(spec, value, array)
    if array.dtype != dtype and array.dtype != dtype.newbyteorder():
        found = type(value).__name__ if array.dtype == object else array.dtype.name
        raise wrong_type(spec, found)
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.astype(dtype, order="C")


def _borrowed(spec: TensorSpec, value: object, otherwise: str) -> Array:
    """Reads, through DLPack, a tensor that NumPy has no other way to read."""
    from tensorkiln.runtime.devices import dlpack

    if dlpack.is_on_host(value):
        return dlpack.BorrowedTensor(spec.name, value).host_array()
    if dlpack.is_on_device(value):
        raise InputError(
            f"Input {spec.name!r} is on a device, and is needed on the CPU. Copy it there, or "
            "compile the model for that device."
        )
    raise InputError(f"Input {spec.name!r} {otherwise}")


def wrong_type(spec: TensorSpec, found: str) -> InputError:
    return InputError(f"Input {spec.name!r} has type {found}, but the model expects {spec.dtype}.")


def _converted(spec: TensorSpec, value: object, numbers: Array) -> Array:
    """Gives Python's numbers the model's type, which may round them but not change them."""
    wanted = DTYPES[spec.dtype]
    with np.errstate(all="ignore"):
        if wanted.is_float:
            is_kept = np.isfinite(numbers) == np.isfinite(numbers.astype(wanted.numpy))
        else:
            # NumPy takes large integers through float64 when they stand beside other numbers.
            numbers = np.array(value, object) if numbers.dtype.kind in "bf" else numbers
            is_inside = (int(wanted.lowest) <= numbers) & (numbers <= int(wanted.highest))
            is_kept = np.asarray(is_inside & (numbers % 1 == 0), bool)
    if not is_kept.all():
        raise InputError(
            f"Input {spec.name!r} holds {numbers[~is_kept][0]}, which {spec.dtype} cannot hold."
        )
    return numbers.astype(wanted.numpy, order="C")


def _wrong_shape(spec: TensorSpec, shape: Sequence[int | None], reason: str = "") -> InputError:
    return SignatureError(
        f"Input {spec.name!r} has shape {format_shape(shape)}, "
        f"but the model expects {format_shape(spec.as_declared().shape)}{reason}."
    )
