"""The inputs that a model is run or tuned on: the user's, or seeded ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array, DType
from tensorkiln.base.errors import InputError
from tensorkiln.base.text import format_shape, quote_all
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.signature import Signature

_SEED = 0


def checked_feeds(
    inputs: Sequence[TensorSpec], arrays: dict[str, Array], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """The user's arrays in the form that the model takes, so that no timed call converts them."""
    signature = Signature(inputs)
    signature.check_known(shapes)
    types = {spec.name: DTYPES[spec.dtype] for spec in inputs}
    conformed, _ = signature.bind({name: _typed(x, types.get(name)) for name, x in arrays.items()})
    for name, shape in shapes.items():
        if arrays[name].shape != shape:
            raise InputError(
                f"Input {name!r} has shape {format_shape(arrays[name].shape)} in --inputs, "
                f"but {format_shape(shape)} in --input-shapes."
            )
    return {spec.name: array for spec, array in zip(inputs, conformed, strict=True)}


def _typed(array: Array, dtype: DType | None) -> Array:
    """An .npz file holds the types that NumPy lacks as raw bytes."""
    is_raw = dtype and dtype.is_narrow and array.dtype == f"V{dtype.size}"
    return array.view(dtype.numpy) if dtype and is_raw else array


def _bound(inputs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    signature = Signature(inputs)
    signature.check_known(shapes)
    sizes: dict[str, int] = {}
    for spec in inputs:
        if spec.name in shapes:
            signature.bind_shape(spec, shapes[spec.name], sizes)
    return sizes


def open_inputs(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]]
) -> list[TensorSpec]:
    """Those whose shape is still open. A shape for one input fixes its symbols in all."""
    sizes = _bound(inputs, shapes)
    return [spec for spec in inputs if _open_symbols(spec) - sizes.keys()]


def seeded_feeds(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Valid inputs, the same on every run."""
    sizes = _bound(inputs, shapes)
    if unsized := open_inputs(inputs, shapes):
        example = " ".join(
            f"{spec.name}:{format_shape(_fill(spec, sizes))}".replace(", ", ",") for spec in unsized
        )
        raise InputError(
            f"The shape of {quote_all(spec.name for spec in unsized)} is open. Give --inputs, or "
            f'--input-shapes "{example}" with a number for each name.'
        )
    generator = np.random.default_rng(_SEED)
    return {spec.name: _seeded_array(spec, sizes, generator) for spec in inputs}


def _open_symbols(spec: TensorSpec) -> set[str]:
    return {size for size in spec.shape if isinstance(size, str)}


def _fill(spec: TensorSpec, sizes: dict[str, int]) -> list[int | str]:
    return [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape]


def _seeded_array(spec: TensorSpec, sizes: dict[str, int], generator: np.random.Generator) -> Array:
    dtype, shape = DTYPES[spec.dtype], [int(size) for size in _fill(spec, sizes)]
    try:
        if dtype.is_float:
            # [0, 1) lies in the domain of most functions, where a normal sample would give NaN.
            return generator.random(shape).astype(dtype.numpy)
        if dtype.is_integer and spec.index_limit:
            limit = min(spec.index_limit, int(dtype.highest) + 1)
            return generator.integers(limit, size=shape).astype(dtype.numpy)
        # Ones are valid as a mask, a length and a divisor.
        return np.ones(shape, dtype.numpy)
    except (MemoryError, ValueError):
        raise InputError(
            f"Input {spec.name!r} of shape {format_shape(shape)} does not fit in memory."
        ) from None
