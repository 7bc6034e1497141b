"""The verifier checks that no node writes where a value that is still needed lies.

It shares no reasoning with the stages that it checks. It counts uses for itself, and compares the
bytes that the host program really hands out. Open sizes are given sample values.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.base.errors import InternalError
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.index import Index, high, low
from tensorkiln.ir.loops import Storage
from tensorkiln.ir.node import substitute, variables_of
from tensorkiln.ops.host import KERNEL

_SAMPLE_SIZE = 101


class Allotment(NamedTuple):
    """A buffer is in this memory. It has all of it, unless it is given `bytes` of an arena."""

    memory: Hashable
    bytes: range | None = None


class Footprint(NamedTuple):
    """These are the bytes `start` plus any sum of steps, with fewer than `count` of each step."""

    start: int
    steps: tuple[tuple[int, int], ...]
    """Pairs of a step and its count, with the longest step first."""

    @property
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
        shifted = (mine._replace(start=mine.start + n * step) for n in range(least, most + 1))
        return any(each.overlaps(theirs) for each in shifted)

    def _without(self, step: int) -> tuple[int, Footprint]:
        if self.steps and self.steps[0][0] == step:
            return self.steps[0][1], Footprint(self.start, self.steps[1:])
        return 1, self


def verify_buffers(graph: Graph, plan: BufferPlan, allotments: Mapping[Value, Allotment]) -> None:
    """Raises `InternalError` if live values overlap. `allotments` has each buffer, by its owner."""
    _Verifier(plan, allotments).check(graph, {})


class _Verifier:
    def __init__(self, plan: BufferPlan, allotments: Mapping[Value, Allotment]) -> None:
        self._plan, self._allotments = plan, allotments
        self._samples: dict[Index, int] = {}
        self._footprints: dict[Value, Footprint | None] = {}

    def check(self, graph: Graph, outer: Mapping[Value, Value]) -> None:
        """`outer` has the enclosing graphs' live values, each with the owner of its buffer."""
        plan, uses = self._plan, graph.use_counts()
        live = {**outer, **{value: plan.location(value).base for value in graph.inputs}}
        for node in graph.nodes:
            if node.op is not KERNEL:
                for subgraph in node.subgraphs:
                    self.check(subgraph, live | {x: x for x in self._filled_by_body(node)})
            if (old := plan.updated.get(node)) and uses[old] == 1:
                if plan.location(old) != plan.location(node.outputs[0]):
                    raise InternalError(f"{node} updates {old}, but its result lies elsewhere")
                del live[old]
            kernel = plan.remainders.get(node, node)
            is_idle = node.op is KERNEL and node not in plan.requests
            for value in kernel.outputs:
                if not is_idle and value not in plan.windows:
                    self._check_write(node, value, live)
                live[value] = plan.location(value).base
            live.update((value, plan.location(value).base) for value in node.outputs)
            uses.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs, *kernel.outputs):
                if value.node and not uses[value]:
                    live.pop(value, None)

    def _filled_by_body(self, node: Node) -> list[Value]:
        """Lists the results of a branch or loop that have their memory while its body runs."""
        carried = node.subgraphs[0].inputs[: node.attributes.get("carried", 0)]
        pairs = zip(carried, node.outputs, strict=False)
        return [final for x, final in pairs if x in self._plan.parts] + [
            *node.outputs[len(carried) :]
        ]

    def _check_write(self, node: Node, value: Value, live: Mapping[Value, Value]) -> None:
        owner = self._plan.location(value).base
        own = self._footprint(value) if value is not owner else None
        if own and (own.start < 0 or own.stop > self._sample(owner.type.bytes)):
            raise InternalError(f"{node} writes {value} outside the buffer of {owner}")
        memory, taken = self._allotments[owner]
        for other, its_owner in live.items():
            if its_owner is owner:
                # A window keeps all that it was cut from.
                mine, theirs = self._footprint(value), self._footprint(self._plan.written(other))
                collides = bool(mine and theirs and mine.overlaps(theirs))
            else:
                its_memory, held = self._allotments[its_owner]
                collides = memory == its_memory and (
                    taken is None
                    or held is None
                    or max(taken.start, held.start) < min(taken.stop, held.stop)
                )
            if collides:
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
