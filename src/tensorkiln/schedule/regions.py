"""Finds the box of a tensor that a piece of program touches.

It reads the lowered loops themselves, so it holds for whatever steps made them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from tensorkiln.ir.bounds import Facts, ceiling, distribute, extreme, is_nonnegative
from tensorkiln.ir.expr import Load, NonNegative, loads_in
from tensorkiln.ir.index import Index, Shape, SymInt, Var, complexity, maximum, minimum
from tensorkiln.ir.loops import For, If, Let, Statement, Store, children
from tensorkiln.ir.node import variables_of
from tensorkiln.ir.tensor import Indices, Tensor

_LARGEST_TILE = 1 << 24
_MOST_COMPLEXITY = 256

Corners: TypeAlias = tuple[Indices, Indices]
"""The first and the last index along each axis."""


@dataclass(frozen=True)
class IndexBox:
    origin: Indices
    extents: Shape

    @classmethod
    def whole(cls, shape: Shape) -> IndexBox:
        return cls((0,) * len(shape), shape)

    def widened(self, least: Sequence[int], shape: Shape, facts: Facts) -> IndexBox:
        extents = list(self.extents)
        for axis, wanted in enumerate(least):
            if wanted > 1:
                extent, room = extents[axis], shape[axis] - self.origin[axis]
                extent = wanted if ceiling(extent) <= wanted else maximum(extent, wanted)
                fits = is_nonnegative(room - extent, facts)
                extents[axis] = extent if fits else minimum(extent, room)
        return IndexBox(self.origin, tuple(extents))

    def capacity(self, shape: Shape) -> IndexBox:
        """Returns the box for a buffer: one around this, with extents that depend on no loop."""
        origin, extents = [], []
        for start, extent, whole in zip(self.origin, self.extents, shape, strict=True):
            most = max(ceiling(extent), 0)
            is_tile = most < (whole if isinstance(whole, int) else _LARGEST_TILE)
            origin.append(start if is_tile else 0)
            extents.append(most if is_tile else whole)
        return IndexBox(tuple(origin), tuple(extents))


def region_of(
    statement: Statement, tensors: Collection[Tensor], facts: Facts, written: bool = False
) -> IndexBox | None:
    """Finds the box that a statement reads (or writes) of tensors of one shape, clipped to it."""
    corners = corners_of(statement, tensors, written)
    if corners is None:
        return None
    origin, extents = [], []
    for first, last, whole in zip(*corners, next(iter(tensors)).shape, strict=True):
        if not written and _is_unwieldy(first, last):
            first, last = 0, whole - 1
        if not is_nonnegative(first, facts):
            first = maximum(first, 0)
        # No proof can use a fact about the larger of two sizes, so that is looked up as it stands.
        room = whole - 1 - last
        if not is_nonnegative(room, facts) and distribute(room) not in facts:
            last = minimum(last, whole - 1)
        origin.append(first)
        extents.append(distribute(last - first + 1))
    return IndexBox(tuple(origin), tuple(extents))


def _is_unwieldy(first: Index, last: Index) -> bool:
    """Says whether bounds that no loop moves are complex enough to give up for the whole axis.

    Each producer's bounds are made from its reader's, and can double with every stage.
    """
    is_fixed = not any(isinstance(v, Var) for v in variables_of(first) | variables_of(last))
    return is_fixed and complexity(first) + complexity(last) > _MOST_COMPLEXITY


@lru_cache(maxsize=4096)
def _loads(value: Any) -> list[Load]:
    return loads_in([value])


def corners_of(
    statement: Statement, tensors: Collection[Tensor], written: bool = False
) -> Corners | None:
    if isinstance(statement, Store | Let):
        accesses = _loads(statement.value)
        if written:
            accesses = (
                _loads(statement.tensor[statement.indices]) if isinstance(statement, Store) else []
            )
        return _hull([_point(x.tensor, x.operands) for x in accesses if x.tensor in tensors])
    inner = [corners_of(child, tensors, written) for child in children(statement)]
    test = statement.condition if isinstance(statement, If) else None
    if isinstance(test, NonNegative) and not test.reads and inner[0]:
        (margin,) = test.operands
        inner[0] = inner[0][0], tuple(_capped(last, margin) for last in inner[0][1])
    corners = _hull([found for found in inner if found is not None])
    if corners is not None and isinstance(statement, For):
        var, extent = statement.var, statement.extent
        return (
            tuple(extreme(first, var, extent, -1) for first in corners[0]),
            tuple(extreme(last, var, extent, 1) for last in corners[1]),
        )
    return corners


def _capped(last: Index, margin: Index) -> Index:
    """Caps `last` at the end of the loop that a margin implies.

    A peeled tile runs only if it fits, and that test says where the whole loop ends.
    """
    end = distribute(last + margin)
    return last if variables_of(last) <= variables_of(end) else minimum(last, end)


def _point(tensor: Tensor, indices: Indices) -> Corners:
    """Returns the corners of one access. An index that is read from data could be anywhere."""
    unknown = [isinstance(index, SymInt) and index.reads for index in indices]
    axes = list(zip(indices, unknown, tensor.shape, strict=True))
    return (
        tuple(0 if anywhere else index for index, anywhere, _ in axes),
        tuple(extent - 1 if anywhere else index for index, anywhere, extent in axes),
    )


def _hull(boxes: list[Corners]) -> Corners | None:
    if len(boxes) < 2:
        return boxes[0] if boxes else None
    firsts: list[tuple[Index, ...]] = list(zip(*(box[0] for box in boxes), strict=True))
    lasts: list[tuple[Index, ...]] = list(zip(*(box[1] for box in boxes), strict=True))
    return tuple(minimum(*axis) for axis in firsts), tuple(maximum(*axis) for axis in lasts)
