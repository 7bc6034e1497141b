"""The types of a graph's inputs, from their declarations and the shapes that the user gives."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnx import ValueInfoProto

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import InputError, ModelError
from tensorkiln.base.text import did_you_mean, format_shape, quote_all
from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.limits import check_size
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.nodes import blaming
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.ir import TensorType
from tensorkiln.ir.index import Index, symbol

_Declared: TypeAlias = tuple[int | str, ...]
"""Text is the name of an open dimension, and empty if it has none."""


def input_types(
    infos: Sequence[ValueInfoProto], input_shapes: Mapping[str, Sequence[int]]
) -> dict[str, TensorType]:
    dtypes: dict[str, DType] = {}
    shapes: dict[str, _Declared | None] = {}
    for info in infos:
        name = text(info.name)
        with blaming(f"input {name!r}"):
            dtypes[name], shapes[name] = _declaration(info)
    given, sizes = check_given(input_shapes, shapes)
    shapes.update(given)
    if unranked := [name for name, shape in shapes.items() if shape is None]:
        raise NeedsSpecialisingError("an input's rank", shapes=unranked)
    taken = {extent for shape in shapes.values() for extent in shape or ()}

    def dimension(name: str, axis: int, extent: int | str) -> Index:
        if isinstance(extent, int):
            return extent
        if not extent:
            extent = f"{name}_{axis}"
            while extent in taken:
                extent += "_"
            taken.add(extent)
        return sizes[extent] if extent in sizes else symbol(extent)

    types = {}
    for name, declared in shapes.items():
        shape = tuple(dimension(name, axis, extent) for axis, extent in enumerate(declared or ()))
        with blaming(f"input {name!r}"):
            check_size(shape, dtypes[name])
        types[name] = TensorType(dtypes[name], shape)
    return types


def _declaration(info: ValueInfoProto) -> tuple[DType, _Declared | None]:
    if not info.name:
        raise ModelError("it must have a name and a type")
    tensor = info.type.tensor_type
    # Some exporters write an open dimension as -1.
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return element_type(tensor.elem_type), shape if tensor.HasField("shape") else None


def check_given(
    input_shapes: Mapping[str, Sequence[int]], declared: Mapping[str, _Declared | None]
) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """The given shapes as integers, and the size that they give to each named dimension."""
    if not isinstance(input_shapes, Mapping):
        raise InputError("input shapes must be a dict from input names to shapes")
    given: dict[str, tuple[int, ...]] = {}
    sizes: dict[str, int] = {}
    deciders: dict[str, str] = {}
    for name, wanted in input_shapes.items():
        if name not in declared:
            raise InputError(
                f"a shape is given for {name!r}, but the model's inputs are "
                f"{quote_all(declared) or 'none'}.{did_you_mean(str(name), declared)}"
            )
        shape = given[name] = _whole_numbers(name, wanted)
        own = declared[name]
        if own is None:
            continue
        pairs = list(zip(own, shape, strict=False))
        if len(own) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            expected = format_shape("?" if extent == "" else extent for extent in own)
            raise InputError(f"input {name!r} has shape {expected}, but {list(shape)} is given")
        for extent, size in pairs:
            if isinstance(extent, str) and extent:
                decider = deciders.setdefault(extent, name)
                if sizes.setdefault(extent, size) != size:
                    raise InputError(
                        f"dimension {extent!r} is given as {sizes[extent]} for input {decider!r}, "
                        f"but as {size} for input {name!r}"
                    )
    return given, sizes


def _whole_numbers(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    problem = f"the shape given for {name!r} must be whole numbers from 0 up, but is {shape!r}"
    try:
        sizes = tuple(int(operator.index(size)) for size in shape)
    except TypeError:
        raise InputError(problem) from None
    if min(sizes, default=0) < 0:
        raise InputError(problem)
    return sizes
