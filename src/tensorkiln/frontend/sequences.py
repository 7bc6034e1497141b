"""Handles sequences whose length is known only at run time, as the tensors that they pack into."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.control import (
    ChangingTypeError,
    Iteration,
    add_loop,
    extents_of,
    shared_shape,
    single,
)
from tensorkiln.frontend.items import (
    Packed,
    SequenceIsReadError,
    TensorSequence,
    Unread,
    map_packed,
)
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least
from tensorkiln.ir.index import Index, product


def _parts(sequence: TensorSequence) -> list[Packed]:
    if isinstance(sequence.start, Unread):
        raise SequenceIsReadError(sequence.start)
    return [*([sequence.start] if sequence.start else []), *map(single, sequence.listed)]


def length_of(sequence: TensorSequence) -> Index:
    return sum((part.count for part in _parts(sequence)), 0)


def rank_of(sequence: TensorSequence) -> int | None:
    """Returns the rank of a sequence's first tensor, or None if it is known to be empty."""
    return next((len(part.shape) for part in _parts(sequence)), None)


def pack(b: OnnxBuilder, sequence: TensorSequence, rank: int = 0) -> Packed:
    """Joins a sequence's tensors into one `Packed`. `rank` is for one that is known to be empty."""
    parts = _parts(sequence)
    return join(b, parts) if parts else Packed(b.full(0, (0,), sequence.dtype), 0, (0,) * rank)


def join(b: OnnxBuilder, parts: Sequence[Packed]) -> Packed:
    parts = [part for part in parts if part.count != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len({len(part.shape) for part in parts}) > 1:
        raise ChangingTypeError(
            "tensors of different ranks are not supported in a sequence whose length, or a "
            "position in which, is known only at run time"
        )
    columns = zip(*(part.shape for part in parts), strict=True)
    shape = tuple(column[0] if len(set(column)) == 1 else None for column in columns)
    data = b.apply("concat", *(flat_data(b, part) for part in parts), axis=0)
    count = sum((part.count for part in parts), 0)
    if None not in shape:
        return Packed(data, count, shape)
    return Packed(data, count, shape, b.apply("concat", *(extents_of(b, p) for p in parts), axis=0))


def flat_data(b: OnnxBuilder, packed: Packed) -> Value:
    return b.reshape(packed.data, (packed.data.size,))


def as_tensors(b: OnnxBuilder, packed: Packed) -> list[Value]:
    """Returns the form in which a sequence enters or leaves a subgraph, or leaves the model."""
    return [flat_data(b, packed), extents_of(b, packed)]


def from_tensors(b: OnnxBuilder, data: Value, extents: Value) -> TensorSequence:
    count, (rank,) = extents.shape[0], b.fixed_shape(extents.shape[1:], "a rank")
    packed = Packed(data, count, (None,) * rank, extents if rank else None)
    return TensorSequence(data.dtype, start=packed)


def _offset(b: OnnxBuilder, packed: Packed, position: Index) -> Index:
    """Returns how many elements come before the tensor at a position."""
    if packed.extents is None or position == 0:
        return 0 if position == 0 else position * product(shared_shape(packed))
    sizes = b.reduce("mul", b.slice(packed.extents, {0: (0, 1, position)}), [1])
    return b.integers(b.reshape(b.reduce("add", sizes, [0]), ()), "an offset", least=0)[0]


def element(b: OnnxBuilder, packed: Packed, position: Index) -> Value:
    """Returns the tensor at a position, which must be in range."""
    if packed.extents is None:
        shape = shared_shape(packed)
    else:
        row = b.reshape(b.slice(packed.extents, {0: (position, 1, 1)}), (len(packed.shape),))
        found = b.integers(row, "a shape", least=0)
        shape = [
            x if known is None else known for known, x in zip(packed.shape, found, strict=True)
        ]
    span = (_offset(b, packed, position), 1, product(shape))
    return b.reshape(b.slice(flat_data(b, packed), {0: span}), shape)


def before(b: OnnxBuilder, packed: Packed, position: Index) -> Packed:
    return _span(b, packed, 0, position, 0, _offset(b, packed, position))


def after(b: OnnxBuilder, packed: Packed, position: Index) -> Packed:
    """Returns the tensors from this position on."""
    return _span(b, packed, position, packed.count, _offset(b, packed, position), packed.data.size)


def _span(
    b: OnnxBuilder, packed: Packed, first: Index, stop: Index, start: Index, end: Index
) -> Packed:
    data = b.slice(flat_data(b, packed), {0: (start, 1, b.at_least_zero(end - start))})
    count = b.at_least_zero(stop - first)
    extents = packed.extents and b.slice(packed.extents, {0: (first, 1, count)})
    return Packed(data, count, packed.shape, extents)


def _agreed_shape(b: OnnxBuilder, packed: Packed, free_axis: int | None = None) -> list[Index]:
    """Returns the dimensions, which a run checks that all share, and the total on `free_axis`."""
    shape: list[Index] = []
    for axis, extent in enumerate(packed.shape):
        if extent is not None:
            shape.append(extent * packed.count if axis == free_axis else extent)
            continue
        column = b.slice(extents_of(b, packed), {1: (axis, 1, 1)})

        def reduced(op: str, column: Value = column) -> Index:
            bounded = b.apply("max", b.reshape(b.reduce(op, column, [0]), ()), b.constant(0, INT64))
            return b.integers(bounded, "a dimension", least=0)[0]

        shape.append(reduced("add" if axis == free_axis else "max"))
        if axis != free_axis:
            least = reduced("min")
            message = (f"the tensors differ along axis {axis}: ", least, " and ", shape[-1])
            b.require(at_least(least, shape[-1], *message))
    return shape


def stack(b: OnnxBuilder, packed: Packed, axis: int = 0) -> Value:
    """Stacks the tensors along a new axis. Without any, a dimension that they would decide is 0."""
    return moved(b, b.reshape(packed.data, (packed.count, *_agreed_shape(b, packed))), 0, axis)


def concatenate(b: OnnxBuilder, packed: Packed, axis: int) -> Value:
    shape = _agreed_shape(b, packed, axis)
    if product(shape[:axis]) == 1:
        return b.reshape(packed.data, shape)
    if packed.extents is None:
        return b.reshape(stack(b, packed, axis), shape)

    def step(inner: OnnxBuilder, position: Index, carried: Sequence[Value]) -> Iteration:
        tensor = element(inner, map_packed(packed, inner.capture), position)
        return Iteration(collected=[single(moved(inner, tensor, axis, 0))])

    _, (turned,) = add_loop(b, packed.count, (), step)
    return moved(
        b, b.reshape(turned.data, [shape[axis], *shape[:axis], *shape[axis + 1 :]]), 0, axis
    )


def moved(b: OnnxBuilder, x: Value, source: int, destination: int) -> Value:
    """Returns `x` with one axis in another place."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return b.transpose(x, order)
