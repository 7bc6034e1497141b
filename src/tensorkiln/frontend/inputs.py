"""Finds the types of a graph's inputs from their declarations and the shapes the user gives."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import InputError, ModelError
from tensorkiln.base.text import did_you_mean, format_shape, quote_all
from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.dimension_names import Declared, DimensionNames, is_a_name
from tensorkiln.frontend.limits import check_size
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.nodes import blaming
from tensorkiln.frontend.onnx_core import ValueInfoProto
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.ir import TensorType
from tensorkiln.runtime.signature import InputShapes, fits


class InputTypes:
    def __init__(
        self,
        infos: Sequence[ValueInfoProto],
        input_shapes: InputShapes,
        distrusted: Collection[str] = (),
    ) -> None:
        """Reads the inputs' declarations, and fits the given shapes to them.

        `distrusted` has the names of dimensions that are known to stand for several sizes.
        """
        self._dtypes: dict[str, DType] = {}
        declared: dict[str, Declared | None] = {}
        for info in infos:
            name = text(info.name)
            with blaming(f"input {name!r}"):
                self._dtypes[name], declared[name] = _declaration(info)
        given = check_given(input_shapes, declared)
        if unranked := [x for x, shape in declared.items() if shape is None and x not in given]:
            raise NeedsSpecialisingError("an input's rank", shapes=unranked)
        pairs = ((declared[name] or (), shape) for name, shape in given.items())
        sizes = {
            name: size
            for name, (size, *others) in sizes_by_name(pairs).items()
            if size is not None and not others and name not in distrusted
        }

        def shape_of(name: str) -> Declared:
            if name not in given:
                return tuple(
                    sizes.get(x, x) if isinstance(x, str) else x for x in declared[name] or ()
                )
            axes = zip(declared[name] or [""] * len(given[name]), given[name], strict=True)
            return tuple(own if size is None else size for own, size in axes)

        self.names = DimensionNames({name: shape_of(name) for name in declared}, distrusted)

    def types(self) -> dict[str, TensorType]:
        """Gives each input its type for a new import."""
        types = {}
        for name, shape in self.names.shapes().items():
            with blaming(f"input {name!r}"):
                check_size(shape, self._dtypes[name])
            types[name] = TensorType(self._dtypes[name], shape)
        return types


def sizes_by_name(
    shapes: Iterable[tuple[Declared, Sequence[int | None]]],
) -> dict[str, set[int | None]]:
    """Collects the sizes that each name stands for, from pairs of declared and actual shapes."""
    sizes: dict[str, set[int | None]] = {}
    for declared, actual in shapes:
        for name, size in zip(declared, actual, strict=False):
            if isinstance(name, str) and is_a_name(name):
                sizes.setdefault(name, set()).add(size)
    return sizes


def _declaration(info: ValueInfoProto) -> tuple[DType, Declared | None]:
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
    input_shapes: InputShapes, declared: Mapping[str, Declared | None]
) -> dict[str, tuple[int | None, ...]]:
    """Returns the given shapes as integers, with None for each size that is left as declared."""
    if not isinstance(input_shapes, Mapping):
        raise InputError("input shapes must be a dict from input names to shapes")
    given = {}
    for name, wanted in input_shapes.items():
        if name not in declared:
            raise InputError(
                f"a shape is given for {name!r}, but the model's inputs are "
                f"{quote_all(declared) or 'none'}.{did_you_mean(str(name), declared)}"
            )
        shape, own = _sizes(name, wanted), declared[name]
        if own is not None and not fits(own, shape):
            expected = format_shape("?" if extent == "" else extent for extent in own)
            raise InputError(f"input {name!r} has shape {expected}, but {list(shape)} is given")
        given[name] = shape
    return given


def _sizes(name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    problem = (
        f"the shape given for {name!r} must be whole numbers from 0 up, with None or -1 for one "
        f"that stays open, but is {shape!r}"
    )
    try:
        sizes = [-1 if size is None else int(operator.index(size)) for size in shape]
    except TypeError:
        raise InputError(problem) from None
    if min(sizes, default=0) < -1:
        raise InputError(problem)
    return tuple(None if size == -1 else size for size in sizes)
