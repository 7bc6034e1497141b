"""Lays the constants out as kernels read them, in one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.base.dtypes import Array, DType
from tensorkiln.graph.ir import TensorType, Value
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import ALIGNMENT
from tensorkiln.runtime.memory import weight_memory
from tensorkiln.schedule.stored_forms import precomputed
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of

_SLAB_BYTES = 1 << 24
"""Padding makes a copy, so a large weight is packed this much at a time."""


@dataclass(frozen=True)
class _Entry:
    offset: int
    size: int
    layout: Layout
    dtype: DType
    array: Callable[[], Array]


class Weights:
    """Offsets are given out first and data is written last, so that nothing is held twice."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self._alignment = alignment
        self._entries: dict[Hashable, _Entry] = {}
        self.size = 0

    def place(self, constant: Value, layout: Layout) -> int:
        data = constant.data
        assert data is not None
        return self._place((constant, layout), constant.type, layout, lambda: data)

    def place_computed(
        self, request: KernelRequest, operands: Sequence[Value], name: str, layout: Layout
    ) -> int:
        """Places a tensor that a kernel's schedule has computed from its constant operands."""
        inputs, tensors = _tensors_of(request.problem, request.algorithm)
        tensor = precomputed(name, layout, tensors)
        known = {t: x.data for t, x in zip(inputs, operands, strict=True) if x.data is not None}
        key = (request, name, *(value for value in operands if value.data is not None))
        type = TensorType(tensor.dtype, tensor.shape)
        return self._place(key, type, layout, lambda: evaluate([tensor], known)[0])

    def _place(
        self, key: Hashable, type: TensorType, layout: Layout, array: Callable[[], Array]
    ) -> int:
        if key not in self._entries:
            size = type.with_layout(layout).bytes
            assert isinstance(size, int)
            self._entries[key] = _Entry(self.size, size, layout, type.dtype, array)
            self.size += -(-size // self._alignment) * self._alignment
        return self._entries[key].offset

    def pack(self, progress: Callable[[int, int], None]) -> Array:
        block = weight_memory(self.size)
        for done, entry in enumerate(self._entries.values(), 1):
            start = entry.offset
            for packed in map(entry.layout.pack, entry.layout.slabs(entry.array(), _SLAB_BYTES)):
                place = block[start : start + packed.nbytes]
                place.view(packed.dtype).reshape(packed.shape)[...] = packed
                start += packed.nbytes
            progress(done, len(self._entries))
        return block

    def starts(self) -> tuple[int, ...]:
        return tuple(entry.offset for entry in self._entries.values())

    def integers(self) -> list[tuple[int, bytes]]:
        """The offset and content of each constant that could hold indices."""
        entries = (entry for entry in self._entries.values() if entry.dtype.is_integer)
        return [(entry.offset, entry.layout.pack(entry.array()).tobytes()) for entry in entries]


@lru_cache(maxsize=256)
def _tensors_of(problem: Problem, algorithm: str) -> tuple[list[Tensor], dict[str, Tensor]]:
    schedule, _ = algorithms_of(problem.target)[algorithm].unscheduled(problem)
    return schedule.inputs, {tensor.name: tensor for tensor in schedule.defined}
