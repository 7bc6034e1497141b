"""Describes where the elements of a tensor lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.ir.index import Index, Shape, ceil_div

Pitches: TypeAlias = tuple[tuple[int, Index], ...]
"""For a tensor inside a larger one: pairs of an axis and the larger one's extent along it.

They set the strides of the axes further out. A dense tensor has none.
"""


def copy_into(place: Array, array: Array) -> None:
    """Copies an array, moving a last axis of four bytes as one word.

    NumPy is slow over a short last axis.
    """
    is_word = array.ndim and array.shape[-1] > 1 and array.shape[-1] * array.itemsize == 4
    if is_word and array.strides[-1] == place.strides[-1] == array.itemsize:
        place, array = place.view(np.uint32)[..., 0], array.view(np.uint32)[..., 0]
    place[...] = array


@dataclass(frozen=True)
class Layout:
    """Lists the dimensions in memory, outermost first, as (axis, block) pairs.

    Each axis has one pair with block 0, followed by any number of blocks cut from it. As text,
    channels-last is `0,2,3,1` and NCHW16c is `0,1,2,3,1:16`. A blocked axis is padded to whole
    blocks, and indices stay logical everywhere: a layout changes only their addresses.
    """

    parts: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        seen: set[int] = set()
        for axis, block in self.parts:
            if block < 0 or (block > 0) != (axis in seen):
                raise ValueError(f"layout {self} must name each axis once, before its blocks")
            seen.add(axis)
        if seen != set(range(len(seen))):
            raise ValueError(f"layout {self} leaves out an axis")

    @classmethod
    def plain(cls, rank: int) -> Layout:
        return cls.permuted(range(rank))

    @classmethod
    def permuted(cls, order: Iterable[int]) -> Layout:
        return cls(tuple((axis, 0) for axis in order))

    @classmethod
    def channels_last(cls, rank: int) -> Layout:
        return cls.permuted((0, *range(2, rank), 1))

    @classmethod
    def parse(cls, text: str) -> Layout:
        parts = [part.partition(":") for part in text.split(",") if part]
        return cls(tuple((int(axis), int(block or 0)) for axis, _, block in parts))

    def __str__(self) -> str:
        return ",".join(f"{axis}:{block}" if block else str(axis) for axis, block in self.parts)

    @property
    def name(self) -> str:
        """Returns a name for people to read."""
        if self == Layout.plain(self.rank):
            return "plain"
        if self.parts == (*Layout.plain(self.rank).parts, (1, self.parts[-1][1])):
            return f"blocks of {self.parts[-1][1]}"
        if self.parts[:-2] == Layout.plain(4).parts and [a for a, _ in self.parts[4:]] == [0, 1]:
            return f"NCHW{self.parts[4][1]}n{self.parts[5][1]}c"
        return "channels-last" if self == Layout.channels_last(self.rank) else str(self)

    def blocked(self, axis: int, block: int) -> Layout:
        """Returns this layout, with a block of `axis` as a new innermost dimension."""
        return Layout((*self.parts, (axis, block)))

    @property
    def order(self) -> tuple[int, ...]:
        """Lists the axes, outermost first."""
        return tuple(axis for axis, block in self.parts if not block)

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def is_blocked(self) -> bool:
        return len(self.parts) > self.rank

    def is_row_major(self, shape: Sequence[Index]) -> bool:
        """Says whether a tensor of this shape lies exactly as it would in the plain layout."""
        order = [axis for axis in self.order if shape[axis] != 1]
        return not self.is_blocked and order == sorted(order)

    def _step(self, position: int) -> int:
        """Returns how far along its axis one step of the dimension at `position` moves."""
        axis = self.parts[position][0]
        return math.prod(block for other, block in self.parts[position + 1 :] if other == axis)

    def shape(self, logical: Sequence[Index]) -> Shape:
        return tuple(
            block or ceil_div(logical[axis], self._step(position))
            for position, (axis, block) in enumerate(self.parts)
        )

    def indices(self, logical: Sequence[Index]) -> tuple[Index, ...]:
        digits = []
        for position, (axis, block) in enumerate(self.parts):
            digit = logical[axis] // self._step(position)
            digits.append(digit % block if block else digit)
        return tuple(digits)

    def block_of(self, axis: int) -> int:
        """Counts the positions along an axis that its blocks together cover."""
        return self._step(self.parts.index((axis, 0)))

    def pack_slab(self, slab: Array, axis: int, start: int, packed: Array) -> None:
        """Writes a slab of a tensor, which starts on a block of `axis`, into the packed whole."""
        position, own = self.parts.index((axis, 0)), self.pack(slab)
        first = start // self._step(position)
        copy_into(
            packed[(*[slice(None)] * position, slice(first, first + own.shape[position]))], own
        )

    def pack(self, array: Array) -> Array:
        """Returns a zero-padded view or copy of `array` whose row-major order is this layout."""
        physical = [extent for extent in self.shape(array.shape) if isinstance(extent, int)]
        by_axis = sorted(range(len(self.parts)), key=lambda position: self.parts[position][0])
        if (padded := self._padded(physical)) != array.shape:
            whole = np.zeros(padded, array.dtype)
            whole[tuple(map(slice, array.shape))] = array
            array = whole
        return array.reshape([physical[p] for p in by_axis]).transpose(np.argsort(by_axis))

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        """Undoes `pack`, for a tensor of this logical shape."""
        physical = [extent for extent in self.shape(shape) if isinstance(extent, int)]
        by_axis = sorted(range(len(self.parts)), key=lambda position: self.parts[position][0])
        whole = packed.reshape(physical).transpose(by_axis).reshape(self._padded(physical))
        return np.asarray(whole[tuple(map(slice, shape))])

    def _padded(self, physical: Sequence[int]) -> tuple[int, ...]:
        padded = [1] * self.rank
        for (axis, _), extent in zip(self.parts, physical, strict=True):
            padded[axis] *= extent
        return tuple(padded)
