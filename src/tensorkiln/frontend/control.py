"""Builds the graph's branches and loops over tensors, from functions that build their bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkiln.base.errors import InternalError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.items import Packed, describe
from tensorkiln.frontend.limits import check_size
from tensorkiln.graph.ir import Graph, TensorType, Value
from tensorkiln.graph.pattern import scalar_of
from tensorkiln.ir.index import Index, Symbol
from tensorkiln.ir.node import variables_of
from tensorkiln.ops.host import IF, LOOP


class ChangingTypeError(UnsupportedError):
    """Signals that a branch or an iteration decides more of a value than its sizes and elements."""


def add_branch(
    b: OnnxBuilder, condition: Value, branches: Sequence[tuple[OnnxBuilder, Sequence[Value]]]
) -> tuple[Value, ...]:
    """Adds a node that runs one of two branches, and returns its results.

    Each branch is a child of `b`, and its results. Those agree in element type and rank.
    """
    local = frozenset().union(*(inner.own_symbols() for inner, _ in branches))
    decided: dict[tuple[Index, ...], Symbol] = {}

    def joint(*extents: Index) -> Index:
        if len(set(extents)) == 1 and local.isdisjoint(variables_of(extents[0])):
            return extents[0]
        if extents not in decided:
            decided[extents] = b.data_symbol("r")
        return decided[extents]

    types = [
        TensorType(first.dtype, tuple(map(joint, first.shape, second.shape)))
        for first, second in zip(*(results for _, results in branches), strict=True)
    ]
    graphs = [inner.finish(results) for inner, results in branches]
    captures = [_captures(inner, g) for (inner, _), g in zip(branches, graphs, strict=True)]
    operands = list(dict.fromkeys(outer for each in captures for outer in each))
    closed = [
        Graph(tuple(own.get(x) or Value(x.type) for x in operands), graph.nodes, graph.outputs)
        for graph, own in zip(graphs, captures, strict=True)
    ]
    attributes = {"defines": tuple(decided.values())}
    return b.add(IF, [condition, *operands], attributes, types, closed).outputs


def _captures(inner: OnnxBuilder, graph: Graph) -> dict[Value, Value]:
    uses = graph.use_counts()
    return {outer: own for outer, own in inner.captured.items() if uses[own]}


@dataclass(frozen=True)
class Iteration:
    """Holds what one iteration gives."""

    carried: Sequence[Value] = ()
    collected: Sequence[Packed] = ()
    proceed: Value | None = None
    """A bool scalar: whether the loop may go on."""


Step = Callable[[OnnxBuilder, Index, Sequence[Value]], Iteration]
"""Builds an iteration in a child builder, from its number and the carried values."""


def add_loop(
    b: OnnxBuilder, limit: Index, initial: Sequence[Value], step: Step
) -> tuple[list[Value], list[Packed]]:
    """Adds a loop, and returns the last carried values and all that the iterations collected.

    `limit` is not negative.

    A carried dimension is taken to be fixed until the body is seen to change it. It then becomes a
    symbol, and the body is built again.
    """
    counter, shapes = b.data_symbol("i"), [list(value.shape) for value in initial]
    changing: list[Symbol] = []
    while True:
        inner, known = b.child(), len(changing)
        inputs = [
            inner.input(None, TensorType(value.dtype, tuple(shape)))
            for value, shape in zip(initial, shapes, strict=True)
        ]
        iteration = step(inner, counter, inputs)
        for shape, before, after in zip(shapes, inputs, iteration.carried, strict=True):
            if (before.dtype, before.rank) != (after.dtype, after.rank):
                raise ChangingTypeError(f"{describe(before)} becomes {describe(after)}")
            for axis, extent in enumerate(after.shape):
                if extent != shape[axis] and shape[axis] not in changing:
                    changing.append(b.data_symbol("c"))
                    shape[axis] = changing[-1]
        if len(changing) == known:
            break
    # A value that the body hands back as it came is only read, and need not be copied.
    starts = dict(zip(inputs, initial, strict=True))
    updates = {
        old: new for old, new in zip(inputs, iteration.carried, strict=True) if new is not old
    }
    if any(not set(changing).isdisjoint(x.shape) for x in inputs if x not in updates):
        updates = dict(zip(inputs, iteration.carried, strict=True))
    loop = _LoopBuilder(
        b, inner, limit, (counter, *changing), replace(iteration, carried=[*updates.values()])
    )
    unchanged = {x: start for x, start in starts.items() if x not in updates}
    finals, collected = loop.add({x: starts[x] for x in updates}, unchanged)
    results = unchanged | dict(zip(updates, finals, strict=True))
    return [results[x] for x in inputs], collected


class _LoopBuilder:
    def __init__(
        self,
        b: OnnxBuilder,
        inner: OnnxBuilder,
        limit: Index,
        symbols: Sequence[Symbol],
        iteration: Iteration,
    ) -> None:
        """Starts a loop.

        `symbols` are the counter, and then the carried dimensions that change.
        """
        self._b, self._inner, self._limit, self._iteration = b, inner, limit, iteration
        self._defines = list(symbols)
        self._local = inner.own_symbols().union(symbols)
        proceed = iteration.proceed
        self._conditions = [proceed] if proceed and not scalar_of(proceed) else []
        self._trips = symbols[0] if self._conditions else limit
        self._results = list(iteration.carried)
        self._stacked: list[int] = []
        self._stack_types: list[TensorType] = []

    def add(
        self, starts: Mapping[Value, Value], unchanged: Mapping[Value, Value]
    ) -> tuple[list[Value], list[Packed]]:
        """Adds the loop's node, and returns the last carried values and what was collected.

        `starts` has the first value of each carried input, and `unchanged` that of others.
        """
        b, inner, collected = self._b, self._inner, self._iteration.collected
        for each in collected:
            self._stack(each.data)
            if not self._is_uniform(each):
                self._stack(extents_of(inner, each), flat=True)
        graph = inner.finish([*self._results, *self._conditions])
        operands = {
            **starts,
            **unchanged,
            **{own: outer for outer, own in _captures(inner, graph).items()},
        }
        attributes = {
            "limit": self._limit,
            "conditional": bool(self._conditions),
            "carried": len(starts),
            "stacked": tuple(self._stacked),
            "counter": self._defines[0],
            "defines": tuple(self._defines),
        }
        types = [*(value.type for value in starts), *self._stack_types]
        body = Graph(tuple(operands), graph.nodes, graph.outputs)
        outputs = b.add(LOOP, list(operands.values()), attributes, types, [body]).outputs
        stacks, joined = iter(outputs[len(starts) :]), []
        for each in collected:
            data, rank = next(stacks), len(each.shape)
            shape = tuple(
                self._outside(n) if n is not None and self._is_fixed(n) else None
                for n in each.shape
            )
            if not self._is_uniform(each):
                table = next(stacks)
                count = (
                    self._trips * each.count if self._is_fixed(each.count) else table.size // rank
                )
                joined.append(Packed(data, count, shape, b.reshape(table, (count, rank))))
            else:
                count = self._trips * each.count if self._is_fixed(each.count) else data.size
                joined.append(Packed(data, count, shape))
        return list(outputs[: len(starts)]), joined

    def _is_fixed(self, extent: Index | None) -> bool:
        return extent is not None and self._local.isdisjoint(variables_of(extent))

    def _outside(self, extent: Index) -> Index:
        """Clamps one of the body's dimensions at zero, for use outside the loop.

        A dimension that the body has checked may be negative if the body never runs.
        """
        return self._b.at_least_zero(extent)

    def _is_uniform(self, packed: Packed) -> bool:
        """Says whether the tensors' shapes and number are known without a table of shapes."""
        return all(map(self._is_fixed, (*packed.shape, packed.count))) or not packed.shape

    def _stack(self, part: Value, flat: bool = False) -> None:
        is_regular = not flat and all(map(self._is_fixed, part.shape))
        carried = self._iteration.carried
        if part in carried and carried.index(part) not in self._stacked:
            self._stacked.append(carried.index(part))
        else:
            self._stacked.append(len(self._results))
            self._results.append(part)
        if not is_regular:
            self._defines.append(self._b.data_symbol("t"))
        shape = (
            (self._trips, *map(self._outside, part.shape)) if is_regular else (self._defines[-1],)
        )
        check_size(shape, part.dtype)
        self._stack_types.append(TensorType(part.dtype, shape))


def extents_of(b: OnnxBuilder, packed: Packed) -> Value:
    """Returns the shape of each tensor, as the rows of a table."""
    if packed.extents:
        return packed.extents
    return b.broadcast(b.sizes(shared_shape(packed)), (packed.count, len(packed.shape)))


def shared_shape(packed: Packed) -> list[Index]:
    if None in packed.shape:
        raise InternalError("tensors of different shapes have no table of them")
    return [extent for extent in packed.shape if extent is not None]


def single(tensor: Value) -> Packed:
    return Packed(tensor, 1, tensor.shape)
