"""Holds the part of a stream's state that generated code extends where it lies.

A run costs a few NumPy operations here, however many tensors the state has.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Mapping

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError, SignatureError
from tensorkiln.base.pages import map_pages, unmap_pages
from tensorkiln.runtime.abi import Holder
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.memory import address_of, array_at
from tensorkiln.runtime.signature import Signature
from tensorkiln.runtime.state_layout import StateLayouts


class StateFrame:
    """Says where in a package's frame the words of such state are, and where the others."""

    def __init__(self, manifest: Manifest, layouts: StateLayouts) -> None:
        specs = (*manifest.inputs, *manifest.outputs)
        *starts, self.words = itertools.accumulate((1 + len(x.shape) for x in specs), initial=0)
        spans = [range(at, at + 1 + len(x.shape)) for x, at in zip(specs, starts, strict=True)]
        inputs, outputs = list(layouts.inputs), [len(manifest.inputs) + n for n in layouts.outputs]
        grown = {*inputs, *outputs}

        self.specs = [specs[n] for n in inputs]
        self.copied = [state.input for state in manifest.state if state.layout is None]
        """The names of the other state, which is fed like any input."""
        self.layouts = list(layouts.inputs.values())
        self.signature = Signature(self.specs)
        self.other_inputs = Signature([x for n, x in enumerate(manifest.inputs) if n not in grown])
        self.other_words = _words([at for n, x in enumerate(spans) if n not in grown for at in x])
        self.holder_words = _words([starts[n] for n in outputs])
        self.sizes_before = _words([at for n in inputs for at in spans[n][1:]])
        self.sizes_after = _words([at for n in outputs for at in spans[n][1:]])

        extents = [extent for spec in self.specs for extent in spec.shape]
        first = {extent: extents.index(extent) for extent in dict.fromkeys(extents)}
        self.symbols = {name: at for name, at in first.items() if isinstance(name, str)}
        """The position of each among the sizes of all the state."""
        self.equal_sizes = _words([first[extent] for extent in extents])
        """For each of those sizes, the position of one that it must equal."""


class GrownState:
    """Owns the memory of one stream's growing tensors, and the frame of its calls."""

    def __init__(self, plan: StateFrame, arrays: Mapping[str, Array]) -> None:
        inputs, _ = plan.signature.bind({spec.name: arrays[spec.name] for spec in plan.specs})
        self._plan = plan
        self._holders = np.zeros((len(inputs), len(Holder)), np.int64)
        self._addresses = address_of(self._holders) + self._holders.strides[0] * np.arange(
            len(inputs)
        )
        self._saved = self._holders[:, Holder.SAVED]
        weakref.finalize(self, _release, self._holders).atexit = False
        self._frame = (ctypes.c_int64 * plan.words)()
        self._words = np.ctypeslib.as_array(self._frame)
        self.sizes = _words([size for array in inputs for size in array.shape])
        """Those of every tensor, one after another. Replacing them is what makes a run count."""
        for holder, layout, array in zip(self._holders, plan.layouts, inputs, strict=True):
            if array.size:
                shape = layout.stored_shape(array.shape)
                try:
                    holder[: Holder.SAVED] = map_pages(math.prod(shape) * array.itemsize)
                except MemoryError:
                    raise InputError("There is no memory for the stream's state.") from None
                layout.pack(array, array_at(int(holder[Holder.ADDRESS]), shape, array.dtype))

    def symbols(self) -> dict[str, int]:
        """Returns the size of each symbol in the state's shapes, on which all must agree."""
        sizes, plan = self.sizes, self._plan
        if sizes.tobytes() != sizes[plan.equal_sizes].tobytes():
            raise SignatureError("The state's tensors differ in a size that they must share.")
        listed = sizes.tolist()
        return {name: listed[at] for name, at in plan.symbols.items()}

    def frame(self, other_words: list[int]) -> ctypes.Array[ctypes.c_int64]:
        """Returns the frame for a call, given the words of the other inputs and outputs."""
        words, plan = self._words, self._plan
        words[plan.other_words] = other_words
        words[plan.sizes_before] = self.sizes
        words[plan.holder_words] = self._addresses
        return self._frame

    def sizes_after_call(self) -> Array:
        sizes: Array = self._words[self._plan.sizes_after]
        return sizes

    def begin(self) -> None:
        """Forgets how to undo the last call."""
        self._saved.fill(0)

    def undo(self) -> None:
        """Puts back any old rows that a call has overwritten since `begin`."""
        for address, _, saved, origin, copy in self._holders.tolist():
            if saved:
                ctypes.memmove(address + origin, address + copy, saved)

    def arrays(self) -> dict[str, Array]:
        """Returns a copy of each tensor, as an ordinary array."""
        arrays, sizes, plan = {}, iter(self.sizes.tolist()), self._plan
        for spec, layout, holder in zip(plan.specs, plan.layouts, self._holders, strict=True):
            shape, dtype = list(itertools.islice(sizes, len(spec.shape))), DTYPES[spec.dtype].numpy
            stored = array_at(int(holder[Holder.ADDRESS]), layout.stored_shape(shape), dtype)
            arrays[spec.name] = layout.unpack(stored, shape)
        return arrays


def _words(numbers: list[int]) -> Array:
    return np.array(numbers, np.int64)


def _release(holders: Array) -> None:
    for address, capacity in holders[:, : Holder.SAVED].tolist():
        if address:
            unmap_pages(address, capacity)
