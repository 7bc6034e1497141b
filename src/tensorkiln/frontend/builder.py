"""Defines the builder that converters get, which enforces the limits and has their shared steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import FLOAT64, INT32, INT64, Array, DType, Scalar
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.dependence import not_known
from tensorkiln.frontend.dimension_names import DimensionNames
from tensorkiln.frontend.limits import MAX_RANK, check_rank, check_size
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.encoding import is_dequantised_constant, is_encoded_constant
from tensorkiln.graph.folding import known_elements
from tensorkiln.graph.inference import infer
from tensorkiln.graph.ir import Graph, Node, TensorType, Value, indices_in
from tensorkiln.graph.operator import Operator, Requirement, at_least
from tensorkiln.graph.place import ON_HOST, Place
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import (
    LIMIT,
    Index,
    Shape,
    Symbol,
    SymInt,
    complexity,
    high,
    low,
    maximum,
    product,
    terms_of,
)

_MOST_COMPLEXITY = 96
"""The sizes of ordinary networks stay within it, and so keep the form that proofs work on."""


class OnnxBuilder(Builder):
    """Builds a graph within the limits, with the steps that converters share.

    Each step returns its operand, and adds no node, where it would change nothing.
    """

    def __init__(
        self, parent: OnnxBuilder | None = None, names: DimensionNames | None = None
    ) -> None:
        super().__init__(parent)
        self._names: DimensionNames = parent._names if parent else names or DimensionNames({})
        self._parent = parent
        self.captured: dict[Value, Value] = {}
        """For a subgraph: the input that stands for each value of the enclosing graph."""
        self.wanted_results: tuple[bool, ...] = ()
        """For each output of the node being converted, whether it has a name."""
        self.has_private_caches: bool = parent.has_private_caches if parent else False
        """As in `InputFacts`."""
        self._extents: set[Index] = set(parent._extents if parent else ())
        self._from_data: set[SymInt] = parent._from_data if parent else set()
        self._unrounded: dict[Value, Value] = parent._unrounded if parent else {}
        self.weight_types: set[DType] = parent.weight_types if parent else set()
        """The types of the large float constants and low-bit weights computed with so far."""
        self.wide_sources: set[str] = parent.wide_sources if parent else set()
        """The nodes that have no 16-bit operand."""

    def _add_folded(
        self, op: Operator, inputs: tuple[Value, ...], attributes: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        if op.name == "broadcast":
            for own, wanted in zip(inputs[0].shape[::-1], attributes["shape"][::-1], strict=False):
                self._names.meet([own], [wanted])
        for type in infer(op, [value.type for value in inputs], attributes).types:
            check_size(type.shape, type.dtype)
            self._extents.update(indices_in(type.shape))
            if self._from_data and any(map(self.depends_on_data, type.shape)):
                self._require_addressable(type.shape)
        return super()._add_folded(op, inputs, attributes)

    def _require_addressable(self, shape: Shape) -> None:
        """Requires that a shape's symbolic sizes keep its number of elements within the limit.

        Sizes from data can be anything. Checked one by one, their product cannot overflow.
        """
        count = product(max(extent, 1) for extent in shape if isinstance(extent, int))
        for extent in indices_in(shape):
            self.require(
                at_least(LIMIT // count, extent, "a dimension of ", extent, " is too large")
            )
            count *= maximum(extent, 1)

    # Where dimensions meet.

    def add(
        self,
        op: Operator,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        types: Iterable[TensorType],
        subgraphs: Sequence[Graph] = (),
        place: Place = ON_HOST,
    ) -> Node:
        if op.name == "define":
            self._names.derive(attributes["defines"][0], attributes["value"])
        return super().add(op, inputs, attributes, types, subgraphs, place)

    def require(self, requirement: Requirement) -> None:
        first, *others = requirement.margins or (0,)
        if others == [-first]:
            terms = terms_of(first)[0]
            self._names.meet(*([x for x in terms if terms[x] * sign > 0] for sign in (1, -1)))
        super().require(requirement)

    def _broadcast_extent(self, extents: Sequence[Index]) -> Index:
        for count in range(1, len(extents)):
            self._names.meet(extents[:count], [extents[count]])
        return super()._broadcast_extent(extents)

    # Subgraphs.

    def child(self) -> OnnxBuilder:
        inner = OnnxBuilder(self)
        inner.sources = self.sources
        return inner

    def capture(self, outer: Value) -> Value:
        """Brings in a value of the enclosing graph. What is known about it stays known."""
        if outer.data is not None:
            return outer
        if node := outer.producer("sizes", "full", "iota"):
            return self.apply(node.op, **node.attributes)
        if outer in self._unrounded:
            return self.rounded(self.capture(self._unrounded[outer]), outer.dtype)
        if is_encoded_constant(outer) or is_dequantised_constant(outer):
            return self._decoded_here(outer)
        if outer not in self.captured:
            self.captured[outer] = self.input(None, outer.type)
        return self.captured[outer]

    def _decoded_here(self, outer: Value) -> Value:
        if not (node := outer.node):
            return outer
        return self.apply(node.op, *map(self._decoded_here, node.inputs), **node.attributes)

    def reached(self, value: Value, owner: OnnxBuilder) -> Value:
        """Brings in a value of `owner`: this graph, or one that encloses it at any depth."""
        if self is owner or self._parent is None:
            return value
        return self.capture(self._parent.reached(value, owner))

    def own_symbols(self) -> frozenset[Symbol]:
        """Returns the symbols that the nodes so far bind, which an enclosing graph cannot see."""
        return frozenset(bound for node in self._nodes for bound in node.defined_symbols)

    def data_symbol(self, hint: str) -> Symbol:
        """Makes a new symbol for a size that a branch or a loop decides."""
        self._from_data.add(named := self.new_symbol(hint))
        return named

    # What is known about sizes and small operands.

    def is_nonnegative(self, index: Index) -> bool:
        """Says whether an index is proven nonnegative, or was checked as a tensor's dimension."""
        return index in self._extents or is_nonnegative(index)

    def at_least_zero(self, index: Index) -> Index:
        return index if self.is_nonnegative(index) else maximum(index, 0)

    def shortened(self, size: Index) -> Index:
        """Names a size that has grown long with a symbol, so that the next does not grow on it."""
        if complexity(size) <= _MOST_COMPLEXITY:
            return size
        return self.define(size, max(low(size), 0) if self.is_nonnegative(size) else low(size))

    def with_short_shape(self, x: Value) -> Value:
        shape = tuple(map(self.shortened, x.shape))
        if shape == x.shape:
            return x
        if x in self._unrounded:
            return self.rounded(self.with_short_shape(self._unrounded[x]), x.dtype)
        return self.apply("slice", x, starts=(0,) * x.rank, steps=(1,) * x.rank, shape=shape)

    def sizes(
        self, values: Sequence[Index], shape: Shape | None = None, dtype: DType = INT64
    ) -> Value:
        short = [self.shortened(size) if high(size) <= LIMIT else size for size in values]
        return super().sizes(short, shape, dtype)

    def depends_on_data(self, index: Index) -> bool:
        return isinstance(index, SymInt) and not self._from_data.isdisjoint(index.variables)

    def define(self, value: Index, least: int = 0) -> Index:
        named = super().define(value, least)
        if isinstance(named, SymInt) and named is not value and self.depends_on_data(value):
            self._from_data.add(named)
        return named

    def integers(
        self, operand: Value, what: str, least: int = -LIMIT, most_elements: int = 2 * MAX_RANK
    ) -> tuple[Index, ...]:
        """Returns the elements of an operand of sizes or positions, which may depend on data."""
        (count,) = self.fixed_shape((operand.size,), f"the length of {what}")
        if count not in (1, *operand.shape) or count > most_elements:
            raise ModelError(f"{what} cannot have shape {list(operand.shape)}")
        elements: list[Index] = []
        # The known parts of a vector stay known, though others beside them come from data.
        parts = [operand]
        while parts:
            part = parts.pop()
            if part.size == 0:
                continue
            if part.node and _only_regroups(part):
                parts += reversed(part.node.inputs)
                continue
            elements += self.indices(part, least)
            self._from_data.update(self._bound.get(part, ()))
        for element in elements if least > -LIMIT else ():
            self.require(at_least(element, least, f"{what} cannot hold ", element))
        return tuple(elements)

    def fixed_array(self, operand: Value, what: str) -> Array:
        """Returns the elements of an operand that decides a rank, an axis or a mode.

        They must be known when compiling.
        """
        if operand.data is not None:
            return operand.data
        if operand.size == 0:
            return np.empty(0, operand.dtype.numpy)
        raise self._not_known(what, known_elements(operand) or [operand])

    def fixed_integers(self, operand: Value | Sequence[int], what: str) -> tuple[int, ...]:
        """Returns a list of integers that must be known when compiling.

        It is an attribute in some opsets and an operand in others.
        """
        if not isinstance(operand, Value):
            return tuple(operand)
        if operand.rank > 1:
            raise ModelError(f"{what} cannot have shape {list(operand.shape)}")
        return tuple(self.fixed_array(operand, what).ravel().tolist())

    def fixed_shape(self, shape: Shape, what: str) -> tuple[int, ...]:
        fixed = tuple(extent for extent in shape if isinstance(extent, int))
        if len(fixed) < len(shape):
            raise self._not_known(what, shape)
        return fixed

    def _not_known(self, what: str, roots: Iterable[Value | Index]) -> UnsupportedError:
        scopes = [self]
        while scopes[-1]._parent:
            scopes.append(scopes[-1]._parent)
        nodes = [node for scope in scopes for node in scope._nodes]
        origins = {own: outer for scope in scopes for outer, own in scope.captured.items()}
        return not_known(what, roots, scopes[-1]._inputs, nodes, origins)

    # Making and moving elements.

    def full(self, value: Scalar, shape: Sequence[Index], dtype: DType) -> Value:
        check_rank(len(shape))
        return self.apply("full", value=value, shape=tuple(shape), dtype=dtype)

    def positions(self, length: Index, trailing: int = 0) -> Value:
        """Counts 0, 1, 2 and so on as int64, followed by `trailing` axes of size 1."""
        counted = self.apply("iota", length=length, dtype=INT64)
        return self.reshape(counted, (length, *[1] * trailing))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.apply("cast", x, to=dtype)

    def rounded(self, wide: Value, dtype: DType) -> Value:
        """Returns `wide` in a narrower type, as a value from which `unrounded` gets it back.

        It is not the value that `cast` gives, as that one stands for rounding that was asked for.
        """
        narrow = self.cast(wide, dtype)
        if narrow is wide:
            return wide
        if node := narrow.node:
            (narrow,) = self.add(node.op, node.inputs, node.attributes, [narrow.type]).outputs
        else:
            narrow = replace(narrow)
        self._unrounded[narrow] = wide
        return narrow

    def unrounded(self, x: Value) -> Value:
        return self._unrounded.get(x, x)

    def as_float(self, x: Value) -> Value:
        """Casts `x` to float64 unless it is a float, for a function defined only on reals."""
        return x if x.dtype.is_float else self.cast(x, FLOAT64)

    def reshape(self, x: Value, shape: Sequence[Index]) -> Value:
        check_rank(len(shape))
        return x if tuple(shape) == x.shape else self.apply("reshape", x, shape=tuple(shape))

    def scalar(self, x: Value, what: str) -> Value:
        """Returns an operand of one element, with rank 0."""
        if isinstance(x.size, int) and x.size != 1:
            raise ModelError(f"{what} must be one number, but has shape {list(x.shape)}")
        return self.reshape(x, ())

    def without_axes(self, x: Value, axes: Sequence[int]) -> Value:
        return self.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        same = list(order) == list(range(x.rank))
        return x if same else self.apply("transpose", x, order=tuple(order))

    def broadcast(self, x: Value, shape: Sequence[Index]) -> Value:
        check_rank(len(shape))
        return x if tuple(shape) == x.shape else self.apply("broadcast", x, shape=tuple(shape))

    def fitted(self, x: Value, shape: Shape, what: str) -> Value:
        """Readies `x` for use beside a tensor of `shape`, which broadcasting must not enlarge."""
        pairs = list(zip(reversed(x.shape), reversed(shape), strict=False))
        clash = any(
            isinstance(own, int) and isinstance(other, int) and own not in (1, other)
            for own, other in pairs
        )
        if clash or x.rank > len(shape):
            raise ModelError(f"{what} {list(x.shape)} cannot be broadcast to {list(shape)}")
        return self.broadcast(x, [1 if own == 1 else other for own, other in reversed(pairs)])

    def slice(self, x: Value, ranges: Mapping[int, tuple[Index, Index, Index]]) -> Value:
        """Slices some axes, each by a start, a step and a count, which must stay inside `x`."""
        whole = [(0, 1, extent) for extent in x.shape]
        chosen = [ranges.get(axis, everything) for axis, everything in enumerate(whole)]
        if chosen == whole:
            return x
        starts, steps, shape = zip(*chosen, strict=True)
        return self.apply("slice", x, starts=starts, steps=steps, shape=shape)

    # Arithmetic.

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.apply("mul", x, factor)

    def divided(self, x: Value, count: Index) -> Value:
        return (
            x if count == 1 else self.apply("div", x, self.cast(self.sizes([count], ()), x.dtype))
        )

    def reduce(self, op: str, x: Value, axes: Iterable[int]) -> Value:
        """Reduces `x` by `op` along these axes, which stay, with size 1."""
        long = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
        return self.apply("reduce", x, axes=long, op=op) if long else x

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        return self.divided(self.reduce("add", x, axes), product(x.shape[axis] for axis in axes))


def _only_regroups(value: Value) -> bool:
    """Says whether its elements are those of its node's operands, one after another."""
    node = value.producer("reshape", "concat", "cast")
    if node is None or not all(isinstance(x.size, int) for x in node.inputs):
        return False
    return node.attributes.get("axis", 0) == 0 and node.inputs[0].dtype in (value.dtype, INT32)
