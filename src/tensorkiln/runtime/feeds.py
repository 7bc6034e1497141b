"""Prepares the inputs that a model is run or tuned on: the user's, or seeded ones."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array, DType
from tensorkiln.base.errors import InputError
from tensorkiln.base.text import format_shape, quote_all
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.signature import InputShapes, Signature, fits

_SEED = 0


def checked_feeds(
    inputs: Sequence[TensorSpec], arrays: dict[str, Array], shapes: InputShapes
) -> dict[str, Array]:
    """Returns the user's arrays as the model takes them, so that no timed call converts them."""
    signature = Signature(inputs)
    signature.check_known(shapes)
    types = {spec.name: DTYPES[spec.dtype] for spec in inputs}
    conformed, _ = signature.bind({name: _typed(x, types.get(name)) for name, x in arrays.items()})
    feeds = {spec.name: array for spec, array in zip(inputs, conformed, strict=True)}
    for name, shape in shapes.items():
        if not fits(feeds[name].shape, shape):
            raise InputError(
                f"Input {name!r} has shape {format_shape(feeds[name].shape)} in --inputs, "
                f"but {format_shape(shape)} in --input-shapes."
            )
    return feeds


def _typed(array: Array, dtype: DType | None) -> Array:
    """Gives raw bytes their type back, as that is how .npz holds the types that NumPy lacks."""
    is_raw = dtype and dtype.is_narrow and array.dtype == f"V{dtype.size}"
    return array.view(dtype.numpy) if dtype and is_raw else array


def _bound(inputs: Sequence[TensorSpec], shapes: InputShapes) -> dict[str, int]:
    signature = Signature(inputs)
    signature.check_known(shapes)
    sizes: dict[str, int] = {}
    for spec in inputs:
        if spec.name in shapes:
            signature.bind_shape(spec, shapes[spec.name], sizes)
    # An input without a shape of its own takes the sizes of the dimensions that share its names.
    names = {
        own: name
        for spec in inputs
        for own, name in zip(spec.shape, spec.as_declared().shape, strict=True)
        if isinstance(own, str)
    }
    by_name = {names[own]: size for own, size in reversed(sizes.items())}
    unsized = {own for spec in inputs if spec.name not in shapes for own in _open_symbols(spec)}
    return {own: by_name[names[own]] for own in unsized if names[own] in by_name} | sizes


def open_inputs(inputs: Sequence[TensorSpec], shapes: InputShapes) -> list[TensorSpec]:
    """Returns the inputs whose shape is still open. A shape for one fixes its symbols in all."""
    sizes = _bound(inputs, shapes)
    return [spec for spec in inputs if _open_symbols(spec) - sizes.keys() and not spec.default]


def seeded_feeds(inputs: Sequence[TensorSpec], shapes: InputShapes) -> dict[str, Array]:
    """Returns valid inputs, the same on every run."""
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
    seeded = {x.name: _seeded_array(x, sizes, generator) for x in inputs if not x.default}
    return checked_feeds(inputs, seeded, {})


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
