"""Builds graphs that are typed, folded and free of common subexpressions as they grow.

Folding cannot wait for a pass: the front end needs the values of shape subgraphs to type the very
next node.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.base.dtypes import INT64, DType, Scalar, dtype_of
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.graph.encoding import add_encoded
from tensorkiln.graph.folding import FREE_ELEMENTS, fold_constants, fold_sizes, known_elements
from tensorkiln.graph.inference import attribute_key, infer, remainder_of
from tensorkiln.graph.ir import Graph, Node, TensorType, Value, without_dead_nodes
from tensorkiln.graph.operator import Kind, Operator, Requirement, operators
from tensorkiln.graph.place import ON_HOST, Place
from tensorkiln.ir.index import LIMIT, Index, Shape, Symbol, SymInt, maximum, minimum, symbol
from tensorkiln.ir.sub_byte import PackedArray, codes_per_byte

_SHARED_CONSTANT_BYTES = 1024

Input: TypeAlias = Value | SymInt | Scalar
"""A number or a size becomes a scalar with the element type of the last operand that has one."""


class Builder:
    """Builds a graph a node at a time, typing, folding and sharing nodes as they are added."""

    def __init__(self, parent: Builder | None = None) -> None:
        """Starts an empty graph. For a subgraph, `parent` is the enclosing graph's builder."""
        self.sources: tuple[str, ...] = ()
        """Recorded on each node that is added."""
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        self._bound: dict[Value, tuple[Symbol, ...]] = {}
        self._defined: dict[Index, Symbol] = dict(parent._defined if parent else {})
        self._symbol_names: set[str] = parent._symbol_names if parent else set()
        self._broadcasts: dict[frozenset[Index], Symbol] = dict(
            parent._broadcasts if parent else {}
        )
        self._covered: dict[Index, frozenset[Index]] = dict(parent._covered if parent else {})

    def input(self, name: str | None, type: TensorType) -> Value:
        self._inputs.append(Value(type, name=name))
        self._symbol_names.update(d.name for d in type.shape if isinstance(d, Symbol))
        return self._inputs[-1]

    def finish(self, outputs: Sequence[Value], names: Sequence[str] = ()) -> Graph:
        graph = Graph(tuple(self._inputs), tuple(self._nodes), tuple(outputs), tuple(names))
        return without_dead_nodes(graph)

    def constant(self, data: ArrayLike | PackedArray, dtype: DType | None = None) -> Value:
        """Makes a constant. A large one of 2 or 4 bits is its bytes, which readers unpack."""
        if isinstance(data, PackedArray):
            return self.apply(
                "unpack", self.constant(data.bytes), dtype=data.dtype, shape=data.shape
            )
        array = np.asarray(data, dtype.numpy if dtype else None)
        value = Value(TensorType(dtype_of(array.dtype), array.shape), data=array)
        if codes_per_byte(value.dtype) > 1 and array.size > FREE_ELEMENTS:
            return self.constant(PackedArray.of(array))
        if array.nbytes > _SHARED_CONSTANT_BYTES:
            return value
        return self._seen.setdefault((value.type, array.tobytes()), (value,))[0]

    def sizes(
        self, values: Sequence[Index], shape: Shape | None = None, dtype: DType = INT64
    ) -> Value:
        """Makes a small tensor of indices, a vector unless `shape` is given."""
        shape = (len(values),) if shape is None else shape
        if all(isinstance(value, int) for value in values):
            fixed = [extent for extent in shape if isinstance(extent, int)]
            return self.constant(np.array(values, dtype.numpy).reshape(fixed))
        return self.apply("sizes", values=tuple(values), shape=shape, dtype=dtype)

    def apply(self, op: str | Operator, /, *inputs: Input, **attributes: Any) -> Value:
        (result,) = self.apply_all(op, *inputs, **attributes)
        return result

    def apply_all(
        self, op: str | Operator, /, *inputs: Input, **attributes: Any
    ) -> tuple[Value, ...]:
        """Applies an operator and returns its results.

        Raises `ModelError` if the operands do not fit it.
        """
        op = operators()[op] if isinstance(op, str) else op
        values = self._as_values(inputs)
        if op.kind is Kind.ELEMENTWISE:
            values = self.broadcast_together(values)
        key = (op, frozenset(values) if op.commutative else values, attribute_key(attributes))
        if key not in self._seen:
            self._seen[key] = self._add_folded(op, values, attributes)
        return self._seen[key]

    def _as_values(self, inputs: Sequence[Input]) -> tuple[Value, ...]:
        typed = [value for value in inputs if isinstance(value, Value)]

        def as_value(item: Input) -> Value:
            if isinstance(item, Value):
                return item
            if isinstance(item, SymInt):
                size = self.sizes([item], ())
                return self.apply("cast", size, to=typed[-1].dtype)
            return self.constant(item, typed[-1].dtype)

        return tuple(map(as_value, inputs))

    def _add_folded(
        self, op: Operator, inputs: tuple[Value, ...], attributes: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        inferred = infer(op, [value.type for value in inputs], attributes)
        for requirement in inferred.unproven:
            self.require(requirement)
        if (encoded := add_encoded(self, op, inputs, attributes, inferred)) is not None:
            return tuple(encoded)
        if (arrays := fold_constants(op, inputs, attributes, inferred)) is not None:
            return tuple(map(self.constant, arrays))
        if (sizes := fold_sizes(inputs, inferred)) is not None:
            return (self.sizes(sizes, inferred.types[0].shape, inferred.types[0].dtype),)
        return self.add(op, inputs, attributes, inferred.types).outputs

    def add(
        self,
        op: Operator,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        types: Iterable[TensorType],
        subgraphs: Sequence[Graph] = (),
        place: Place = ON_HOST,
    ) -> Node:
        """Appends a node just as it is given."""
        node = Node(op, tuple(inputs), attributes, (), self.sources, tuple(subgraphs), place)
        node.outputs = tuple(Value(type, node) for type in types)
        self._symbol_names.update(defined.name for defined in node.defined_symbols)
        self._nodes.append(node)
        return node

    def require(self, requirement: Requirement) -> None:
        """Has runs check what is unproven of a requirement.

        Raises `ModelError` if it cannot hold.
        """
        unproven = remainder_of(requirement)
        if unproven and self._seen.get(unproven.margins) is None:
            self._seen[unproven.margins] = ()
            attributes = {"margins": unproven.margins, "message": unproven.message}
            self.add(operators()["require"], (), attributes, ())

    def new_symbol(self, hint: str, least: int = 0) -> Symbol:
        number = len(self._symbol_names)
        while (name := f"{hint}{number}") in self._symbol_names:
            number += 1
        self._symbol_names.add(name)
        return symbol(name, least)

    def define(self, value: Index, least: int = 0) -> Index:
        """Returns a symbol for `value`, which must be known not to be below `least`."""
        if isinstance(value, int | Symbol):
            return value
        if value not in self._defined:
            named = self._defined[value] = self.new_symbol("d", least)
            self.add(operators()["define"], (), {"defines": (named,), "value": value}, ())
        return self._defined[value]

    def indices(self, value: Value, least: int = -LIMIT) -> tuple[Index, ...]:
        """Returns the elements of a small integer value.

        Those unknown until run time become symbols. A run fails if one of those is below `least`. A
        run fails if one of those is below `least`.
        """
        known = known_elements(value)
        if known is not None:
            return tuple(known)
        if not isinstance(value.size, int):
            raise UnsupportedError(f"an operand of type {value.type} must have a fixed length")
        if value not in self._bound or any(bound.low < least for bound in self._bound[value]):
            self._bound[value] = tuple(self.new_symbol("n", least) for _ in range(value.size))
            wide = self.apply("cast", value, to=INT64)
            self.add(operators()["bind"], (wide,), {"defines": self._bound[value]}, ())
        return self._bound[value]

    def broadcast_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Returns the shape that NumPy's rules give. A symbolic size may turn out to be 1."""
        rank = max(map(len, shapes), default=0)
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        result = []
        for column in zip(*padded, strict=True):
            extents = [extent for extent in dict.fromkeys(column) if extent != 1]
            fixed = [extent for extent in extents if isinstance(extent, int)]
            if len(fixed) > 1:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ModelError(f"shapes {listed} cannot be broadcast together")
            result.append(fixed[0] if fixed else self._broadcast_extent(extents))
        return tuple(result)

    def _broadcast_extent(self, extents: Sequence[Index]) -> Index:
        # Sizes that are 1 only together, such as S and min(S, 512), can only broadcast if equal.
        alike: dict[Index, list[Index]] = {}
        for extent in extents:
            alike.setdefault(minimum(extent, 2), []).append(extent)
        extents = [maximum(*group) for group in alike.values()]
        if len(extents) < 2:
            return extents[0] if extents else 1
        # A symbol for each set of sizes keeps shapes short, however often they are broadcast.
        covered = frozenset().union(*(self._covered.get(e, (e,)) for e in extents))
        if covered not in self._broadcasts:
            joint = self._broadcasts[covered] = self.new_symbol("b")
            self._covered[joint] = covered
            value = maximum(*extents) * minimum(*extents, 1)
            self.add(operators()["define"], (), {"defines": (joint,), "value": value}, ())
        return self._broadcasts[covered]

    def broadcast_together(self, values: Sequence[Value], spared: int = 0) -> tuple[Value, ...]:
        """Makes each dimension of the values 1 or the common one, but for the last `spared`."""
        shapes = [value.shape[: value.rank - spared] for value in values]
        if len(set(shapes)) < 2:
            return tuple(values)
        common = self.broadcast_shape(shapes)
        result = []
        for value, shape in zip(values, shapes, strict=True):
            aligned = zip(shape, common[len(common) - len(shape) :], strict=True)
            wanted = tuple(1 if own == 1 else joint for own, joint in aligned)
            if wanted != shape:
                value = self.apply("broadcast", value, shape=wanted + value.shape[len(shape) :])
            result.append(value)
        return tuple(result)
