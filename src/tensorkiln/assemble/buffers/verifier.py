"""Checks that no node writes where a value that is still needed lies.

It shares no reasoning with the stages that it checks. It counts uses for itself, and compares the
bytes that the host program really hands out to values, and to their mirrors across a device's link.
Open sizes are given sample values. Workspaces and a loop's own counters are not checked.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.base.errors import InternalError
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.index import Index, high, low
from tensorkiln.ir.loops import Storage
from tensorkiln.ir.node import substitute, variables_of
from tensorkiln.ops.host import IF, KERNEL

_SAMPLE_SIZE = 101


class Allotment(NamedTuple):
    """Says which bytes of an arena a buffer has, or else that it has all of some other memory."""

    memory: Hashable
    start: float = 0
    stop: float = math.inf


class Mirror(NamedTuple):
    """Describes a value's copy in another memory, needed from its first user until its last ends.

    A graph is a user when its results are read, after all its nodes.
    """

    value: Value
    allotment: Allotment
    first: Node | Graph
    last: Node | Graph


@dataclass(frozen=True)
class Footprint:
    """Covers the bytes at `start` plus any sum of steps, with fewer than `count` of each step."""

    start: int
    steps: tuple[tuple[int, int], ...]
    """Pairs of a step and its count, with the longest step first."""

    @cached_property
    def stop(self) -> int:
        return self.start + sum(step * (count - 1) for step, count in self.steps) + 1

    def overlaps(self, other: Footprint) -> bool:
        if self.stop <= other.start or other.stop <= self.start:
            return False
        step = max((step for step, _ in self.steps + other.steps), default=1)
        if step == 1:
            return True
        (count, mine), (others, theirs) = self._without(step), other._without(step)
        # Only the difference between the two positions along this step matters.
        least = max(1 - others, (theirs.start - mine.stop) // step + 1)
        most = min(count - 1, (theirs.stop - 1 - mine.start) // step)
        shifted = (Footprint(mine.start + n * step, mine.steps) for n in range(least, most + 1))
        return any(each.overlaps(theirs) for each in shifted)

    def _without(self, step: int) -> tuple[int, Footprint]:
        if self.steps and self.steps[0][0] == step:
            return self.steps[0][1], Footprint(self.start, self.steps[1:])
        return 1, self


def verify_buffers(
    graph: Graph, plan: BufferPlan, allotments: Mapping[Value, Allotment], mirrors: Iterable[Mirror]
) -> None:
    """Raises `InternalError` if live values overlap. `allotments` has each buffer, by its owner."""
    _Verifier(plan, allotments, mirrors).check(graph)


class _Verifier:
    def __init__(
        self, plan: BufferPlan, allotments: Mapping[Value, Allotment], mirrors: Iterable[Mirror]
    ) -> None:
        self._plan, self._allotments = plan, allotments
        self._mirrors: dict[Node | Graph, list[Mirror]] = defaultdict(list)
        for mirror in mirrors:
            for user in {mirror.first, mirror.last}:
                self._mirrors[user].append(mirror)
        self._samples: dict[Index, int] = {}
        self._footprints: dict[Value, Footprint | None] = {}
        self._live: set[Value] = set()
        self._contents: dict[Value, dict[Value, int]] = defaultdict(dict)
        """For each owner, what was written in its buffer, and how many live values read that."""
        self._taken: dict[Hashable, list[tuple[float, float, Value]]] = defaultdict(list)
        """For each memory, the start, stop and first value of each buffer in use, in order."""

    def check(self, graph: Graph) -> None:
        plan, uses = self._plan, graph.use_counts()
        all_uses = uses.copy()
        for value in graph.inputs:
            self._begin(value, "an input")
        for node in graph.nodes:
            self._begin_mirrors(node)
            if node.op is not KERNEL and node.subgraphs:
                self._check_bodies(node)
            if (old := plan.updated.get(node)) and uses[old] == 1:
                if plan.location(old) != plan.location(node.outputs[0]):
                    raise InternalError(f"{node} updates {old}, but its result lies elsewhere")
                self._end(old)
            if growth := plan.grown.get(node):
                self._check_growth(graph, node, growth.past, all_uses[growth.past])
            kernel = plan.remainders.get(node, node)
            is_idle = node.op is KERNEL and node not in plan.requests
            for value in kernel.outputs:
                if not is_idle and value not in plan.read_in_place:
                    self._check_write(node, value)
                self._begin(value, node)
            for value in node.outputs:
                self._begin(value, node)
            self._end_mirrors(node)
            uses.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs, *kernel.outputs):
                if value.node and not uses[value]:
                    self._end(value)
        self._begin_mirrors(graph)
        self._end_mirrors(graph)
        for value in graph.inputs + graph.outputs:
            self._end(value)

    def _check_growth(self, graph: Graph, node: Node, past: Value, reads: int) -> None:
        """Checks that a state's memory, which may move and change, has no other user."""
        (result,) = node.outputs
        if past not in graph.inputs or reads != 1:
            raise InternalError(f"{node} grows {past}, which something else needs")
        if result not in graph.outputs or self._plan.location(result).base is not result:
            raise InternalError(f"{node} grows {past} into {result}, which is no output of its own")
        if past.type.layout != result.type.layout:
            raise InternalError(f"{node} grows {past}, but its result has another layout")

    def _check_bodies(self, node: Node) -> None:
        """Checks the bodies of a branch or a loop.

        A body fills most results of its branch or loop, so they have their memory already.
        """
        carried = node.subgraphs[0].inputs[: node.attributes.get("carried", 0)]
        pairs = zip(carried, node.outputs, strict=False)
        filled = [final for x, final in pairs if x in self._plan.written_in_place]
        filled += node.outputs[len(carried) :]
        if node.op is IF:  # Where a branch's own result has the slot, that result stands for it.
            owners = (self._plan.location(x).base for x in node.subgraphs[0].outputs)
            slots = zip(filled, map(self._allotments.get, owners), strict=True)
            filled = [x for x, slot in slots if slot != self._allotments[x]]
        for value in filled:
            self._begin(value, node)
        for subgraph in node.subgraphs:
            self.check(subgraph)
        for value in node.outputs:
            self._end(value)

    def _begin(self, value: Value, cause: Node | str) -> None:
        """Makes a value live. No other buffer with a live value may overlap its own."""
        if value in self._live:
            return
        self._live.add(value)
        # A slice keeps all that it was cut from.
        owner, written = self._plan.location(value).base, self._plan.source_of(value)
        if not (contents := self._contents[owner]):
            self._take(self._allotments[owner], value, cause)
        contents[written] = contents.get(written, 0) + 1

    def _end(self, value: Value) -> None:
        if value not in self._live:
            return
        self._live.remove(value)
        owner, written = self._plan.location(value).base, self._plan.source_of(value)
        contents = self._contents[owner]
        contents[written] -= 1
        if not contents[written]:
            del contents[written]
        if not contents:
            self._free(self._allotments[owner])

    def _begin_mirrors(self, user: Node | Graph) -> None:
        for mirror in self._mirrors.get(user, ()):
            if mirror.first is user:
                self._take(mirror.allotment, mirror.value, "a transfer")

    def _end_mirrors(self, user: Node | Graph) -> None:
        for mirror in self._mirrors.get(user, ()):
            if mirror.last is user:
                self._free(mirror.allotment)

    def _take(self, allotment: Allotment, value: Value, cause: Node | str) -> None:
        memory, start, stop = allotment
        if start < stop:
            taken = self._taken[memory]
            position = bisect.bisect(taken, start, key=itemgetter(0))
            for first, last, other in taken[max(position - 1, 0) : position + 1]:
                if first < stop and start < last:
                    raise InternalError(f"{cause} puts {value} over {other}, which is still needed")
            taken.insert(position, (start, stop, value))

    def _free(self, allotment: Allotment) -> None:
        if allotment.start < allotment.stop:
            taken = self._taken[allotment.memory]
            del taken[bisect.bisect_left(taken, allotment.start, key=itemgetter(0))]

    def _check_write(self, node: Node, value: Value) -> None:
        """Checks a write against the other values in the same buffer."""
        owner = self._plan.location(value).base
        if (value is owner and not self._contents[owner]) or not (own := self._footprint(value)):
            return
        if own.start < 0 or own.stop > self._sample(owner.type.bytes):
            raise InternalError(f"{node} writes {value} outside the buffer of {owner}")
        for other in self._contents[owner]:
            if (theirs := self._footprint(other)) and own.overlaps(theirs):
                raise InternalError(f"{node} writes {value} over {other}, which is still needed")

    def _footprint(self, value: Value) -> Footprint | None:
        """Returns the bytes of its buffer that a value takes, or None if it is empty."""
        if value not in self._footprints:
            _, offset, pitches = self._plan.location(value)
            shape, layout = tuple(map(self._sample, value.shape)), value.type.layout
            pitches = tuple((axis, self._sample(pitch)) for axis, pitch in pitches)
            storage = Storage((0,) * value.rank, shape, layout, pitches=pitches)
            steps = [(1, value.dtype.size)]
            for stride, extent in zip(
                storage.strides[::-1], layout.shape(shape)[::-1], strict=True
            ):
                step, count = self._sample(stride) * value.dtype.size, self._sample(extent)
                if step == steps[0][0] * steps[0][1]:
                    steps[0] = steps[0][0], steps[0][1] * count
                elif count > 1:
                    steps.insert(0, (step, count))
            found = Footprint(self._sample(offset), tuple(sorted(steps, reverse=True)))
            self._footprints[value] = found if min(shape, default=1) > 0 else None
        return self._footprints[value]

    def _sample(self, size: Index) -> int:
        for each in sorted(variables_of(size) - self._samples.keys(), key=str):
            wanted = _SAMPLE_SIZE + 2 * len(self._samples)
            self._samples[each] = min(max(wanted, low(each)), high(each))
        sample = size if isinstance(size, int) else substitute(size, self._samples)
        assert isinstance(sample, int)
        return sample
