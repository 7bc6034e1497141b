"""Converts state that grows in place between ordinary arrays and the layout that the code uses."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.runtime.manifest import Manifest


@dataclass(frozen=True)
class StateLayout:
    """Has whole blocks of one axis outermost, and then the other axes in order.

    The rows of a block lie among those, after the first `depth` of them.
    """

    axis: int
    block: int
    depth: int

    @classmethod
    def parse(cls, text: str, rank: int) -> StateLayout:
        """Reads a layout such as `2,0,1,2:64,3`, and raises `ValueError` if it is no such one."""
        if found := re.fullmatch(r"(\d+),((?:\d+,)*)\1:([1-9]\d*)((?:,\d+)*)", text):
            axis, before, after = int(found[1]), found[2].split(",")[:-1], found[4].split(",")[1:]
            if axis < rank and before + after == [str(x) for x in range(rank) if x != axis]:
                return cls(axis, int(found[3]), len(before))
        raise ValueError(f"{text!r} is no layout for state of rank {rank}")

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        others = [size for axis, size in enumerate(shape) if axis != self.axis]
        blocks = -(-shape[self.axis] // self.block)
        return (blocks, *others[: self.depth], self.block, *others[self.depth :])

    def pack(self, array: Array, stored: Array | None = None) -> Array:
        """Writes an array in this layout, to `stored` or else to new memory, and returns that."""
        stored = np.zeros(self.stored_shape(array.shape), array.dtype) if stored is None else stored
        for block, rows in self._pairs(stored, array):
            block[...] = rows
        return stored

    def unpack(self, stored: Array, shape: Sequence[int]) -> Array:
        array = np.empty(shape, stored.dtype)
        for block, rows in self._pairs(stored, array):
            rows[...] = block
        return array

    def _pairs(self, stored: Array, array: Array) -> list[tuple[Array, Array]]:
        """Returns matching views of the two forms: of the whole blocks, and of what is left."""
        blocks, rows = np.moveaxis(stored, 1 + self.depth, 1), np.moveaxis(array, self.axis, 0)
        whole, left = divmod(len(rows), self.block)
        pairs = [(blocks[:whole], rows[: whole * self.block].reshape(blocks[:whole].shape))]
        return [*pairs, (blocks[whole, :left], rows[-left:])] if left else pairs


class StateLayouts:
    """Holds the layout of each input and output that grows in place, by its position."""

    def __init__(self, manifest: Manifest) -> None:
        inputs = {spec.name: number for number, spec in enumerate(manifest.inputs)}
        outputs = {spec.name: number for number, spec in enumerate(manifest.outputs)}
        self.inputs: dict[int, StateLayout] = {}
        self.outputs: dict[int, StateLayout] = {}
        """Both are in the order of the manifest's `state`."""
        for state in manifest.state:
            if state.layout is not None:
                layout = StateLayout.parse(state.layout, len(state.start))
                self.inputs[inputs[state.input]] = self.outputs[outputs[state.output]] = layout

    def packed(self, inputs: list[Array]) -> list[Array]:
        """Returns a run's inputs as the code reads them."""
        if not self.inputs:
            return inputs
        return [self.inputs[n].pack(x) if n in self.inputs else x for n, x in enumerate(inputs)]
