"""Converts the operators on sequences and optionals.

A sequence stays a list of values for as long as its length is known.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.base.dtypes import BOOL
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend import sequences
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_one_of
from tensorkiln.frontend.control import Iteration, add_loop, single
from tensorkiln.frontend.converters.reshaping import concat, unsqueeze
from tensorkiln.frontend.converters.scan_loop import slice_at
from tensorkiln.frontend.interface import declared_element_type
from tensorkiln.frontend.items import Absent, Item, Packed, TensorSequence, describe, map_tensors
from tensorkiln.frontend.onnx_core import TensorProto, TypeProto
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.subgraph import Subgraph, tensors
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, ceil_div, maximum, minimum, total

_MOST_LISTED = 64
"""A tensor that splits into more equal parts than this stays packed, to keep the graph small."""
_MOST_SPLIT_SIZES = 4096


@converter("SequenceEmpty")
def sequence_empty(b: OnnxBuilder, *, dtype: int = TensorProto.FLOAT) -> Item:
    return TensorSequence(element_type(dtype))


@converter("SequenceConstruct")
def sequence_construct(b: OnnxBuilder, *parts: Value) -> Item:
    return TensorSequence(parts[0].dtype, parts)


@converter("SequenceLength")
def sequence_length(b: OnnxBuilder, sequence: TensorSequence) -> Value:
    return b.sizes([sequences.length_of(sequence)], ())


def _position(b: OnnxBuilder, given: Value | None, length: Index, spare: int = 0) -> Index:
    """Returns a position counted from the front, and checked to be below `length + spare`.

    The default is the last.
    """
    position = b.integers(b.scalar(given, "position"), "position")[0] if given else -1
    message = ("position ", position, " is out of range for a sequence of length ", length)
    b.require(at_least(position, -length, *message))
    b.require(at_least(length + spare - 1, position, *message))
    if isinstance(position, int):
        return position + length if position < 0 else position
    if b.is_nonnegative(position):
        return position
    return b.define(position + length * minimum(maximum(-position, 0), 1))


@converter("SequenceAt")
def sequence_at(b: OnnxBuilder, sequence: TensorSequence, position: Value) -> Value:
    return _at(b, sequence, _position(b, position, sequences.length_of(sequence)))


def _at(b: OnnxBuilder, sequence: TensorSequence, position: Index) -> Value:
    if not sequence.listed and sequence.start is None:
        raise ModelError("the sequence is empty")
    from_end = position - sequences.length_of(sequence)
    if isinstance(from_end, int) and -from_end <= len(sequence.listed):
        return sequence.listed[from_end]
    return sequences.element(b, sequences.pack(b, sequence), position)


@converter("SequenceInsert")
def sequence_insert(
    b: OnnxBuilder, sequence: TensorSequence, tensor: Value, position: Value | None = None
) -> Item:
    if tensor.dtype is not sequence.dtype:
        raise ModelError(f"a {tensor.dtype} tensor cannot go into {describe(sequence)}")
    if position is None:
        return replace(sequence, listed=(*sequence.listed, tensor))
    return _spliced(
        b, sequence, _position(b, position, sequences.length_of(sequence), 1), 0, tensor
    )


@converter("SequenceErase")
def sequence_erase(b: OnnxBuilder, sequence: TensorSequence, position: Value | None = None) -> Item:
    return _spliced(b, sequence, _position(b, position, sequences.length_of(sequence)), 1)


def _spliced(
    b: OnnxBuilder, sequence: TensorSequence, position: Index, removed: int, *added: Value
) -> TensorSequence:
    listed = sequence.listed
    at = position - sequences.length_of(sequence) + len(listed)
    if isinstance(at, int) and at >= 0:
        return replace(sequence, listed=(*listed[:at], *added, *listed[at + removed :]))
    whole = sequences.pack(b, sequence, *(tensor.rank for tensor in added))
    front, back = (
        sequences.before(b, whole, position),
        sequences.after(b, whole, position + removed),
    )
    return TensorSequence(
        sequence.dtype, start=sequences.join(b, [front, *map(single, added), back])
    )


@converter("SplitToSequence")
def split_to_sequence(
    b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> Item:
    axis = axis_of(axis, x.rank)
    if split is None:
        return _unit_parts(b, x, axis, bool(keepdims))
    # The specification has keepdims ignored beside split, but torch exports `unbind` this way.
    if split.rank == 0 and not keepdims and b.fixed_array(split, "with keepdims 0, split") == 1:
        return _unit_parts(b, x, axis, keep_axis=False)
    if split.rank == 0:
        return _equal_parts(b, x, axis, b.integers(split, "split", least=1)[0])
    sizes = b.integers(split, "split", least=0, most_elements=_MOST_SPLIT_SIZES)
    extent, covered = x.shape[axis], total(sizes)
    b.require(equal(covered, extent, "the parts cover ", covered, " of a dimension of ", extent))
    parts = []
    start: Index = 0
    for size in sizes:
        parts.append(b.slice(x, {axis: (start, 1, size)}))
        start += size
    return TensorSequence(x.dtype, tuple(parts))


def _unit_parts(b: OnnxBuilder, x: Value, axis: int, keep_axis: bool) -> TensorSequence:
    count = x.shape[axis]
    shape = (*x.shape[:axis], *[1] * keep_axis, *x.shape[axis + 1 :])
    if isinstance(count, int) and count <= _MOST_LISTED:
        parts = (b.reshape(slice_at(b, x, axis, position), shape) for position in range(count))
        return TensorSequence(x.dtype, tuple(parts))
    return TensorSequence(x.dtype, start=Packed(sequences.moved(b, x, axis, 0), count, shape))


def _equal_parts(b: OnnxBuilder, x: Value, axis: int, size: Index) -> TensorSequence:
    """Splits `x` along `axis` into parts of `size`. The last may be shorter."""
    extent = x.shape[axis]
    count = ceil_div(extent, size)

    def part(b: OnnxBuilder, x: Value, number: Index) -> Value:
        length = maximum(minimum(size, extent - number * size), 0)
        return b.slice(x, {axis: (number * size, 1, length)})

    def step(inner: OnnxBuilder, number: Index, carried: Sequence[Value]) -> Iteration:
        return Iteration(collected=[single(part(inner, inner.capture(x), number))])

    if size == 1:
        return _unit_parts(b, x, axis, keep_axis=True)
    if isinstance(count, int) and count <= _MOST_LISTED:
        return TensorSequence(x.dtype, tuple(part(b, x, number) for number in range(count)))
    return TensorSequence(x.dtype, start=add_loop(b, count, (), step)[1][0])


@converter("ConcatFromSequence")
def concat_from_sequence(
    b: OnnxBuilder, sequence: TensorSequence, *, axis: int, new_axis: int
) -> Value:
    expect_one_of(new_axis, "new_axis", 0, 1)
    b.require(at_least(sequences.length_of(sequence), 1, "the sequence is empty"))
    if sequence.start is None:
        parts = [unsqueeze(b, x, [axis]) if new_axis else x for x in sequence.listed]
        return concat(b, *parts, axis=axis)
    packed = sequences.pack(b, sequence)
    joined = sequences.stack if new_axis else sequences.concatenate
    return joined(b, packed, axis_of(axis, len(packed.shape) + new_axis))


@converter("SequenceMap")
def sequence_map(
    b: OnnxBuilder, first: TensorSequence, *others: Value | TensorSequence, body: Subgraph
) -> list[Item]:
    operands, length = (first, *others), sequences.length_of(first)
    body.expect(len(operands), len(b.wanted_results))
    for other in others:
        if isinstance(other, TensorSequence):
            own = sequences.length_of(other)
            b.require(equal(length, own, "its sequences have lengths ", length, " and ", own))

    def mapped(b: OnnxBuilder, items: Sequence[Item], position: Index) -> list[Value]:
        inputs = [_at(b, x, position) if isinstance(x, TensorSequence) else x for x in items]
        return tensors(b, body.build(b, inputs), "an output of the body")

    def step(inner: OnnxBuilder, position: Index, carried: Sequence[Value]) -> Iteration:
        items = [map_tensors(item, inner.capture) for item in operands]
        return Iteration(collected=list(map(single, mapped(inner, items, position))))

    if length == 0:
        return [TensorSequence(declared_element_type(type)) for type in body.declared_outputs]
    if first.start is None:
        rows = [mapped(b, operands, position) for position in range(len(first.listed))]
        return [TensorSequence(column[0].dtype, column) for column in zip(*rows, strict=True)]
    return [TensorSequence(x.data.dtype, start=x) for x in add_loop(b, length, (), step)[1]]


@converter("Optional")
def optional(b: OnnxBuilder, item: Item | None = None, *, type: TypeProto | None = None) -> Item:
    if item is not None:
        return item
    if type is None:
        raise ModelError("it must have either an input or the attribute type")
    return Absent(declared_element_type(type))


@converter("OptionalHasElement")
def optional_has_element(b: OnnxBuilder, item: Item | None = None) -> Value:
    return b.constant(item is not None and not isinstance(item, Absent), BOOL)


@converter("OptionalGetElement")
def optional_get_element(b: OnnxBuilder, item: Item) -> Item:
    if isinstance(item, Absent):
        raise ModelError("the optional is empty")
    return item
