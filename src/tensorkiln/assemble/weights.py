"""Lays the constants out as kernels read them, in one block of memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.packing import pack_into, with_shared
from tensorkiln.base.dtypes import Array
from tensorkiln.base.snapshot import drop_pages
from tensorkiln.graph.ir import TensorType, Value
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import variable
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor, inlined
from tensorkiln.runtime.abi import ALIGNMENT
from tensorkiln.runtime.memory import weight_memory
from tensorkiln.schedule.stored_forms import precomputed
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of

_COMPARED_BYTES = 1 << 18
_CONCURRENT_BYTES = 1 << 26
"""Larger constants are packed one at a time, as each may need a temporary copy of its own size."""
_LARGE_TABLE_BYTES = 4 << 20
"""Mapping a smaller one would save less than the two huge pages that it breaks up."""


@dataclass(frozen=True)
class _Entry:
    offset: int
    size: int
    layout: Layout
    tensor: Tensor
    known: Mapping[Tensor, Array]
    """The constants that the tensor is, or is computed from."""

    @property
    def sources(self) -> list[tuple[Tensor, int]]:
        """Gives a key shared by the operands that one launch computes from the same constants."""
        return [(tensor, id(array)) for tensor, array in self.known.items()]


class Contents:
    """Equals another if the two arrays, each in its layout, would be the same bytes."""

    def __init__(self, array: Array, layout: Layout) -> None:
        self._bits = array.transpose(layout.order).view(f"u{array.itemsize}")
        parts = tuple((layout.order.index(axis), block) for axis, block in layout.parts)
        self._form = array.dtype, self._bits.shape, parts, self._bits.flat[:16].tobytes()

    def __hash__(self) -> int:
        return hash(self._form)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Contents) or self._form != other._form:
            return False
        ours, theirs = map(np.atleast_1d, (self._bits, other._bits))
        if ours.__array_interface__ == theirs.__array_interface__:
            return True
        rows = max(_COMPARED_BYTES * len(ours) // max(ours.nbytes, 1), 1)
        slabs = (slice(start, start + rows) for start in range(0, len(ours), rows))
        is_same = all(np.array_equal(ours[slab], theirs[slab]) for slab in slabs)
        drop_pages([ours, theirs])
        return is_same


class Weights:
    """Places constants first and writes their data last, so that nothing is held twice."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self._alignment = alignment
        self._entries: dict[Hashable, _Entry] = {}
        self.size = 0

    def add(self, constant: Value, layout: Layout) -> int:
        assert constant.data is not None
        tensor = Tensor("constant", constant.shape, constant.dtype)
        return self._place(Contents(constant.data, layout), tensor, layout, {tensor: constant.data})

    def add_computed(
        self, request: KernelRequest, operands: Sequence[Value], name: str, layout: Layout
    ) -> int:
        """Places a tensor that a kernel's schedule has computed from its constant operands."""
        inputs, tensors = _tensors_of(request.problem, request.algorithm)
        tensor = precomputed(name, layout, tensors)
        known = {t: x.data for t, x in zip(inputs, operands, strict=True) if x.data is not None}
        key: Hashable = (request, name, *(value for value in operands if value.data is not None))
        if (copied := copied_constant(request, operands, name, layout)) is not None:
            key = Contents(copied, layout)
        return self._place(key, tensor, layout, known)

    def _place(
        self, key: Hashable, tensor: Tensor, layout: Layout, known: Mapping[Tensor, Array]
    ) -> int:
        if key not in self._entries:
            size = TensorType(tensor.dtype, tensor.shape).with_layout(layout).bytes
            assert isinstance(size, int)
            self._entries[key] = _Entry(self.size, size, layout, tensor, known)
            self.size += -(-size // self._alignment) * self._alignment
        return self._entries[key].offset

    def packing(self) -> tuple[Array, list[Callable[[], None]]]:
        """Returns the block, and the tasks that fill it. They may run at once, longest first."""
        block, one_at_a_time = weight_memory(self.size), threading.Lock()

        def pack(entries: Sequence[_Entry]) -> None:
            with one_at_a_time if _size_of(entries) > _CONCURRENT_BYTES else nullcontext():
                known = with_shared([entry.tensor for entry in entries], entries[0].known)
                for entry in entries:
                    place = block[entry.offset : entry.offset + entry.size]
                    pack_into(place, entry.tensor, known, entry.layout)

        groups = [list(x) for _, x in groupby(self._entries.values(), lambda x: x.sources)]
        return block, [partial(pack, x) for x in sorted(groups, key=_size_of, reverse=True)]

    def starts(self) -> tuple[int, ...]:
        return tuple(entry.offset for entry in self._entries.values())

    def spans_of(self, tables: Sequence[Array]) -> tuple[tuple[int, int], ...]:
        """Returns the offset and size of each large tensor that is made from one of the tables."""
        return tuple(
            (entry.offset, entry.size)
            for entry in self._entries.values()
            if entry.size >= _LARGE_TABLE_BYTES
            and any(array is table for array in entry.known.values() for table in tables)
        )

    def integers(self) -> list[tuple[int, bytes]]:
        """Returns the offset and content of each constant that could hold indices."""
        return [
            (entry.offset, entry.layout.pack(*evaluate([entry.tensor], entry.known)).tobytes())
            for entry in self._entries.values()
            if entry.tensor.dtype.is_integer
        ]


def _size_of(entries: Sequence[_Entry]) -> int:
    return sum(entry.size for entry in entries)


def copied_constant(
    request: KernelRequest, operands: Sequence[Value], name: str, layout: Layout
) -> Array | None:
    """Returns the constant that a kernel's operand is, if packing changes only its layout."""
    source = _copied_input(request.problem, request.algorithm, name, layout)
    return None if source is None else operands[source].data


@lru_cache(maxsize=1024)
def _copied_input(problem: Problem, algorithm: str, name: str, layout: Layout) -> int | None:
    inputs, tensors = _tensors_of(problem, algorithm)
    tensor = precomputed(name, layout, tensors)
    here = [variable(f"i{n}", extent).value for n, extent in enumerate(tensor.shape)]
    value = inlined(tensor[here])
    return next(
        (n for n, x in enumerate(inputs) if x.shape == tensor.shape and x[here] is value), None
    )


@lru_cache(maxsize=256)
def _tensors_of(problem: Problem, algorithm: str) -> tuple[list[Tensor], dict[str, Tensor]]:
    schedule, _ = algorithms_of(problem.target)[algorithm].unscheduled(problem)
    return schedule.inputs, {tensor.name: tensor for tensor in schedule.defined}
