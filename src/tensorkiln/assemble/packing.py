"""Computes a constant and writes it in a layout, with little more memory than the result takes.

A large one goes a slab at a time, in the order in which its source lies in the model's file. The
pages of that file are dropped behind it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from tensorkiln.base.dtypes import Array
from tensorkiln.base.snapshot import drop_pages
from tensorkiln.ir.evaluate import evaluate, evaluate_index
from tensorkiln.ir.expr import Choose, Expr, Load, loads_in
from tensorkiln.ir.index import high, replaced, variable
from tensorkiln.ir.layout import Layout, copy_into
from tensorkiln.ir.node import substitute, walk
from tensorkiln.ir.tensor import Stage, Tensor, compute, inlined, stages_of

SLAB_BYTES = 1 << 24


def with_shared(tensors: Sequence[Tensor], known: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Adds to the known tensors those that several of these would otherwise each compute."""
    needs = Counter(stage for tensor in tensors for stage in stages_of([tensor], known))
    read = (x for stage, count in needs.items() if count == 1 for x in stage.inputs)
    shared = [x for x in dict.fromkeys([*tensors, *read]) if x.stage and needs[x.stage] > 1]
    return {**known, **dict(zip(shared, evaluate(shared, known), strict=True))}


def pack_into(
    memory: Array,
    tensor: Tensor,
    known: Mapping[Tensor, Array],
    layout: Layout,
    slab_bytes: int = SLAB_BYTES,
) -> None:
    """Fills bytes with a tensor, which is one of the `known` ones or is computed from them."""
    packed = memory.view(tensor.dtype.numpy).reshape([high(n) for n in layout.shape(tensor.shape)])
    if memory.size <= slab_bytes or not (slabs := _Slabs.of(tensor, known)):
        copy_into(packed, layout.pack(*evaluate([tensor], known)))
        drop_pages(known.values())
        return
    axis = slabs.slowest_axis()
    extent, block = high(tensor.shape[axis]), layout.block_of(axis)
    length = block * max(slab_bytes * extent // (memory.size * block), 1)
    for start in range(0, extent, length):
        layout.pack_slab(slabs.cut(axis, start, min(length, extent - start)), axis, start, packed)
        drop_pages(known.values())


class _Slabs:
    """Holds a tensor as one expression over known ones, of which any part can be computed alone."""

    def __init__(self, tensor: Tensor, known: Mapping[Tensor, Array]) -> None:
        self._shape, self._known = tensor.shape, known
        self._axes = [variable(f"i{n}", extent) for n, extent in enumerate(tensor.shape)]
        self._here = tuple(axis.value for axis in self._axes)
        self._value: Expr = inlined(
            tensor[self._here], lambda x: x.outputs[0] not in known and _is_computed_alone(x)
        )
        self._loads = loads_in([self._value])

    @classmethod
    def of(cls, tensor: Tensor, known: Mapping[Tensor, Array]) -> _Slabs | None:
        slabs = cls(tensor, known)
        is_direct = all(x.tensor in known and not _is_indirect(x) for x in slabs._loads)
        return slabs if slabs._loads and is_direct else None

    def slowest_axis(self) -> int:
        """Finds the axis that travels furthest through the largest source."""
        load = max(self._loads, key=lambda each: self._known[each.tensor].nbytes)
        strides, corner = self._known[load.tensor].strides, dict.fromkeys(self._axes, 0)

        def offset(position: Mapping[object, int]) -> int:
            indices = (evaluate_index(index, {**corner, **position}) for index in load.operands)
            return sum(index * stride for index, stride in zip(indices, strides, strict=True))

        distances = [abs(offset({axis: axis.high}) - offset({})) for axis in self._axes]
        return distances.index(max(distances))

    def cut(self, axis: int, start: int, length: int) -> Array:
        if isinstance(self._value, Load) and self._value.operands == self._here:
            span = (*[slice(None)] * axis, slice(start, start + length))
            if (whole := self._known[self._value.tensor]).shape == self._shape:
                return whole[span]
        slab = compute(
            "slab",
            replaced(self._shape, axis, length),
            lambda i: substitute(
                self._value, dict(zip(self._axes, replaced(i, axis, i[axis] + start), strict=True))
            ),
        )
        return evaluate([slab], self._known)[0]


def _is_computed_alone(stage: Stage) -> bool:
    """Says whether inlining it repeats no work. Each element of a choice computes every option."""
    return not any(isinstance(term, Choose) for term in walk(stage.values))


def _is_indirect(load: Load) -> bool:
    return bool(loads_in(load.operands))
