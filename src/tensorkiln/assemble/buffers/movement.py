"""Follows elements through a kernel that only moves them, as offsets and strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from tensorkiln.graph.ir import Graph, Node, TensorType, Value, without_dead_nodes
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import Index, Shape, product, replaced, total
from tensorkiln.ir.layout import Pitches
from tensorkiln.ir.loops import Storage

_MOVEMENTS = frozenset({"concat", "slice", "reshape", "transpose", "copy"})


class MustCopy(Exception):
    """Tells users why a value cannot be shown to be safe, or as fast, in place."""


class Box(NamedTuple):
    """Places a tensor's elements at `offset` plus each index times its stride, all in elements."""

    offset: Index
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, type: TensorType, pitches: Pitches = ()) -> Box:
        if type.layout.is_blocked:
            raise MustCopy(f"the layout is {type.layout.name}")
        storage = Storage((0,) * len(type.shape), type.shape, type.layout, pitches=pitches)
        by_axis = dict(zip(type.layout.order, storage.strides, strict=True))
        return cls(0, type.shape, tuple(by_axis[axis] for axis in range(len(type.shape))))

    def pitches_as(self, type: TensorType) -> Pitches:
        """Finds the pitches with which a tensor of this type has these strides."""
        if type.layout.is_blocked:
            raise MustCopy(f"the layout is {type.layout.name}")
        if product(self.shape) == 0:
            raise MustCopy("a tensor is empty")
        axes = [axis for axis in type.layout.order if self.shape[axis] != 1]
        if axes and self.strides[axes[-1]] != 1:
            raise MustCopy("the order of the elements in memory changes")
        pitches = []
        for outer, inner in pairwise(axes):
            stride, step, extent = self.strides[outer], self.strides[inner], self.shape[inner]
            if stride == step * extent:
                continue
            pitch = stride // step if step != 0 else 0
            if stride != step * pitch or not is_nonnegative(pitch - extent):
                raise MustCopy("the order of the elements in memory changes")
            pitches.append((inner, pitch))
        return tuple(pitches)

    def shifted(self, starts: Sequence[Index], shape: Shape) -> Box:
        steps = (start * stride for start, stride in zip(starts, self.strides, strict=True))
        return Box(self.offset + total(steps), shape, self.strides)

    def permuted(self, order: Sequence[int]) -> Box:
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return Box(self.offset, shape, strides)

    def reshaped(self, type: TensorType) -> Box:
        """Gives the same elements the shape of `type`, whose layout is the plain one."""
        if product(type.shape) != product(self.shape):
            raise MustCopy("the sizes of a reshape are compared only at run time")
        if keeps_axes(self.shape, type.shape):
            kept = [x for x, extent in zip(self.strides, self.shape, strict=True) if extent != 1]
            strides: list[Index] = []
            dense: Index = 1
            for extent in reversed(type.shape):
                strides.insert(0, dense if extent == 1 else kept.pop())
                dense = strides[0] * extent
            return Box(self.offset, type.shape, tuple(strides))
        if self.pitches_as(TensorType(type.dtype, self.shape)):
            raise MustCopy("a reshape would cross the gaps between rows")
        return Box.of(type)._replace(offset=self.offset)


class Piece(NamedTuple):
    """Says that `size` elements of an operand would need no moving, if all of it lay in `box`."""

    operand: Value
    box: Box
    size: Index


def keeps_axes(old: Shape, new: Shape) -> bool:
    """Says whether a reshape only adds or drops axes of one element."""
    return [n for n in old if n != 1] == [n for n in new if n != 1]


def moved_values(body: Graph) -> set[Value]:
    """Finds the values in a kernel's body that are made of its operands, unchanged."""
    moved = set(body.inputs)
    for node in body.nodes:
        if node.op.name in _MOVEMENTS and moved.issuperset(node.inputs):
            moved.update(node.outputs)
    return moved


def concat_parts(value: Value, box: Box) -> list[tuple[Value, Box]]:
    """Lists the parts of a concatenation that lies in `box`. Any other value is its one part."""
    if not (concat := value.producer("concat")):
        return [(value, box)]
    axis, origin = concat.attributes["axis"], (0,) * value.rank
    edges = (0, *accumulate(part.shape[axis] for part in concat.inputs))
    # A part is written before the checks on the later ones have run, so it cannot rely on them.
    for part in concat.inputs:
        fits = replaced(part.shape, axis, edges[-1]) == value.shape
        if not fits or not is_nonnegative(part.shape[axis]):
            raise MustCopy("the sizes of the parts are checked only at run time")
    return [
        (part, box.shifted(replaced(origin, axis, edge), part.shape))
        for part, edge in zip(concat.inputs, edges, strict=False)
    ]


def pieces_of(value: Value, box: Box) -> Iterator[Piece]:
    """Works back from where a moved value lies to where its operands would have to."""
    node = value.node
    if node is None:
        yield Piece(value, box, value.size)
        return
    source = node.inputs[0]
    match node.op.name:
        case "concat":
            for part, place in concat_parts(value, box):
                yield from pieces_of(part, place)
        case "slice":
            starts = _starts(node)
            if source.node or not all(isinstance(start, int) for start in starts):
                raise MustCopy("the result needs memory that holds only some of an operand")
            yield Piece(source, box.shifted([-x for x in starts], source.shape), value.size)
        case "reshape":
            yield from pieces_of(source, box.reshaped(source.type))
        case "transpose":
            back = [node.attributes["order"].index(axis) for axis in range(value.rank)]
            yield from pieces_of(source, box.permuted(back))
        case _:
            yield from pieces_of(source, box)


def box_in_operand(value: Value, operand: Box) -> Box:
    """Works out where a moved value, which joins nothing, lies in its one operand."""
    node = value.node
    if node is None:
        return operand
    box = box_in_operand(node.inputs[0], operand)
    match node.op.name:
        case "slice":
            return box.shifted(_starts(node), value.shape)
        case "reshape":
            return box.reshaped(value.type)
        case "transpose":
            return box.permuted(node.attributes["order"])
    return box


def _starts(node: Node) -> Shape:
    steps = zip(node.attributes["steps"], node.outputs[0].shape, strict=True)
    if any(step != 1 and extent != 1 for step, extent in steps):
        raise MustCopy("the slice has a step other than 1")
    starts: Shape = node.attributes["starts"]
    return starts


def partial_concat(kernel: Node, positions: range) -> Node:
    """Makes the kernel that writes only these adjacent parts of a concatenation's result."""
    (body,), (whole,) = kernel.subgraphs, kernel.outputs
    concat = body.outputs[0].node
    assert concat
    axis, parts = concat.attributes["axis"], tuple(concat.inputs[at] for at in positions)
    shape = replaced(whole.shape, axis, total(part.shape[axis] for part in parts))
    rest = Node(concat.op, parts, {"axis": axis}, sources=concat.sources)
    rest.outputs = (Value(TensorType(whole.dtype, shape), rest),)
    nodes = without_dead_nodes(Graph(body.inputs, (*body.nodes, rest), rest.outputs)).nodes
    read = {value for node in nodes for value in node.inputs}
    operands = {x: outer for x, outer in zip(body.inputs, kernel.inputs, strict=True) if x in read}
    smaller = Graph(tuple(operands), nodes, rest.outputs)
    made = Node(kernel.op, tuple(operands.values()), {}, (), kernel.sources, (smaller,))
    made.attributes = {**kernel.attributes, "sizes": Workload.of(made)[1]}
    made.outputs = (Value(TensorType(whole.dtype, shape, whole.type.chosen_layout), made),)
    return made
