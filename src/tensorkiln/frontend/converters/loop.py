"""Converts Loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.base.dtypes import BOOL, INT64
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.control import ChangingTypeError, Iteration, add_loop, single
from tensorkiln.frontend.items import (
    Absent,
    Item,
    SequenceIsReadError,
    TensorSequence,
    Unread,
    describe,
    map_tensors,
)
from tensorkiln.frontend.limits import MAX_UNROLLED_ITERATIONS
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.sequences import as_tensors, from_tensors, join, pack, rank_of, stack
from tensorkiln.frontend.subgraph import Subgraph, tensor_of, tensors
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import LIMIT, Index


@converter("Loop")
def loop(
    b: OnnxBuilder,
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Item,
    body: Subgraph,
) -> list[Item]:
    """Converts Loop.

    With M alone, the specification has the body's own condition ignored. It has a loop with neither
    M nor cond never end, but ONNX Runtime lets the body end that.
    """
    if len(b.wanted_results) < len(initial):
        raise ModelError(f"it must have an output for each of its {len(initial)} carried values")
    body.expect(2 + len(initial), 1 + len(b.wanted_results))
    if trips is None and condition is None:
        condition = b.constant(True, BOOL)
    limit = b.scalar(trips, "M") if trips else b.constant(LIMIT, INT64)
    if condition:
        limit = _if_true(b, b.scalar(condition, "cond"), limit)
    each = _Loop(body, condition, initial)
    try:
        return each.at_run_time(b, limit)
    except ChangingTypeError as error:
        return each.unrolled(b, limit, str(error))


def _if_true(b: OnnxBuilder, condition: Value, limit: Value) -> Value:
    if condition.data is None:
        return b.apply("select", condition, limit, 0)
    return limit if condition.data else b.constant(0, INT64)


@dataclass
class _Loop:
    """Builds one Loop node, as a loop at run time or unrolled.

    A carried sequence is taken to be only appended to, until the body is seen to do more. What is
    appended is collected in linear time. Any other sequence is carried as its tensors.
    """

    body: Subgraph
    condition: Value | None
    initial: Sequence[Item]
    ranks: dict[int, int] = field(default_factory=dict)
    """For each sequence that is carried whole, by its position: the rank of its tensors."""
    appended: list[int] = field(default_factory=list)
    """The positions of the other sequences that the body adds something to."""

    def _iterate(
        self, b: OnnxBuilder, number: Index, carried: Sequence[Item]
    ) -> tuple[Value | None, list[Item], list[Value]]:
        """Builds one iteration, and returns whether to go on, carried values and scan outputs."""
        shape = [1] * self.condition.rank if self.condition else []
        going = b.reshape(b.constant(True, BOOL), shape)
        proceed, *results = self.body.build(b, [b.sizes([number], ()), going, *carried])
        proceed = tensor_of(b, proceed, "the body's condition")
        if proceed.dtype is not BOOL:
            raise ModelError(f"the body's condition must be bool, but is {describe(proceed)}")
        for before, after in zip(carried, results, strict=False):
            if before.dtype is not after.dtype and Absent not in (type(before), type(after)):
                raise ModelError(f"{describe(before)} becomes {describe(after)}")
        return (
            b.scalar(proceed, "the body's condition") if self.condition else None,
            results[: len(carried)],
            tensors(b, results[len(carried) :], "a scan output"),
        )

    def at_run_time(self, b: OnnxBuilder, limit: Value) -> list[Item]:
        count = b.at_least_zero(b.integers(limit, "M")[0])
        while True:
            starts = {
                position: Unread()
                for position, item in enumerate(self.initial)
                if isinstance(item, TensorSequence) and position not in self.ranks
            }
            try:
                return self._attempt(b, count, starts)
            except SequenceIsReadError as error:
                read = [position for position, start in starts.items() if start is error.start]
                if not read:
                    raise
                self.ranks[read[0]] = self._rank(b, read[0])

    def _rank(self, b: OnnxBuilder, position: int) -> int:
        """Returns the rank of a sequence's tensors. If it starts empty, a first iteration tells."""
        sequence = self.initial[position]
        if isinstance(sequence, TensorSequence) and rank_of(sequence) is None:
            trial = b.child()
            carried = [map_tensors(item, trial.capture) for item in self.initial]
            sequence = self._iterate(trial, b.data_symbol("i"), carried)[1][position]
        rank = rank_of(sequence) if isinstance(sequence, TensorSequence) else None
        return rank or 0

    def _attempt(self, b: OnnxBuilder, count: Index, starts: dict[int, Unread]) -> list[Item]:
        unread = {
            position: TensorSequence(self.initial[position].dtype, start=start)
            for position, start in starts.items()
        }

        def step(inner: OnnxBuilder, number: Index, state: Sequence[Value]) -> Iteration:
            carried = self._items(inner, state, unread)
            proceed, results, scanned = self._iterate(inner, number, carried)
            collected, self.appended = list(map(single, scanned)), []
            for position, start in starts.items():
                result = results[position]
                if not isinstance(result, TensorSequence) or result.start is not start:
                    raise SequenceIsReadError(start)
                if result.listed:
                    self.appended.append(position)
                    collected.append(join(inner, list(map(single, result.listed))))
            return Iteration(self._state(inner, results), collected, proceed)

        state, collected = add_loop(b, count, self._state(b, self.initial), step)
        sequences = {p: item for p in starts if isinstance(item := self.initial[p], TensorSequence)}
        for position in reversed(self.appended):
            added, first = collected.pop(), sequences[position]
            joined = join(b, [pack(b, first, len(added.shape)), added])
            sequences[position] = TensorSequence(first.dtype, start=joined)
        return [*self._items(b, state, sequences), *(stack(b, each) for each in collected)]

    def _state(self, b: OnnxBuilder, items: Sequence[Item]) -> list[Value]:
        """Returns the tensors that carry these values."""
        state: list[Value] = []
        for position, (first, item) in enumerate(zip(self.initial, items, strict=True)):
            if type(item) is not type(first):
                raise ChangingTypeError(f"{describe(first)} becomes {describe(item)}")
            if isinstance(item, Value):
                state.append(item)
            elif isinstance(item, TensorSequence) and position in self.ranks:
                packed = pack(b, item, self.ranks[position])
                if len(packed.shape) != self.ranks[position]:
                    raise ChangingTypeError("the tensors in a sequence change their rank")
                state += as_tensors(b, packed)
        return state

    def _items(
        self, b: OnnxBuilder, state: Sequence[Value], others: dict[int, TensorSequence]
    ) -> list[Item]:
        """Rebuilds the carried values from `_state`'s tensors and the sequences it leaves out."""
        remaining, items = iter(state), list[Item]()
        for position, first in enumerate(self.initial):
            if isinstance(first, Value):
                items.append(next(remaining))
            elif position in self.ranks:
                items.append(from_tensors(b, next(remaining), next(remaining)))
            else:
                items.append(others.get(position, first))
        return items

    def unrolled(self, b: OnnxBuilder, limit: Value, reason: str) -> list[Item]:
        subject = f"{reason}, so the number of iterations"
        carried, rows = list(self.initial), list[list[Value]]()
        for number in range(int(b.fixed_array(limit, subject))):
            if number == MAX_UNROLLED_ITERATIONS:
                raise UnsupportedError(f"{subject} cannot be over {MAX_UNROLLED_ITERATIONS}")
            proceed, carried, scanned = self._iterate(b, number, carried)
            rows.append(scanned)
            if proceed and not b.fixed_array(proceed, subject):
                break
        if rows:
            columns = [join(b, list(map(single, column))) for column in zip(*rows, strict=True)]
            return [*carried, *(stack(b, column) for column in columns)]
        trial = b.child()
        scanned = self._iterate(trial, 0, [map_tensors(x, trial.capture) for x in carried])[2]
        shapes = [[n if isinstance(n, int) else 0 for n in x.shape] for x in scanned]
        empties = zip(shapes, scanned, strict=True)
        return [*carried, *(b.full(0, (0, *shape), x.dtype) for shape, x in empties)]
