"""Defers compiling a model until a run shows enough about its inputs."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tensorkiln.assumptions import Assumptions
from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError, ModelError, TensorkilnError, UnsupportedError
from tensorkiln.base.input_facts import Form, InputAllowances, InputFacts, NeedsSpecialisingError
from tensorkiln.base.remembering import remembered
from tensorkiln.base.text import format_shape
from tensorkiln.recipe import Recipe
from tensorkiln.runtime.devices.dlpack import is_on_device, shape_of
from tensorkiln.runtime.manifest import StateSpec, TensorSpec
from tensorkiln.runtime.model import Model, variant_for
from tensorkiln.runtime.signature import Signature, conform, fits

MAX_SPECIALISATIONS = 32
"""How many compiled variants a model keeps. The least recently used one goes first."""
MAX_SPECIALISED_ELEMENTS = 1024
"""A larger input is data. Compiling for its value would be computing the model while compiling."""


@dataclass(frozen=True)
class Outline:
    """Holds what a model declares, which is all that is known of it until it is compiled."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional: dict[str, TensorSpec | str]
    """The inputs that have initialisers. Text says why one cannot be fed."""
    metadata: dict[str, str]
    state: tuple[StateSpec, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> Outline:
        def read() -> Any:
            from tensorkiln.outline import outline_of

            return outline_of(recipe.source.loaded().proto, recipe.input_shapes, recipe.state)

        return msgspec.convert(remembered(recipe.question("outline"), read), cls)


@dataclass(frozen=True)
class _Needs:
    """Names the tensors whose values, and those whose shapes, a variant was compiled for."""

    values: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()

    def widened(self, error: NeedsSpecialisingError) -> _Needs:
        values = {*self.values, *error.values}
        return _Needs(tuple(sorted(values)), tuple(sorted({*self.shapes, *error.shapes, *values})))


@dataclass(frozen=True)
class _Feeds:
    forms: dict[str, Form]
    tensors: dict[str, Any]
    """Arrays, and tensors on a GPU as they were given."""
    allowances: InputAllowances

    def shape(self, name: str) -> tuple[int, ...]:
        return shape_of(self.tensors[name])

    def value(self, name: str) -> Array:
        if not isinstance(array := self.tensors[name], np.ndarray):
            raise InputError(
                f"Input {name!r} is on a device, and the model is compiled for its value. "
                "Give it as a NumPy array."
            )
        return array

    def key(self, needs: _Needs) -> Hashable:
        """Returns a key that is equal for the feeds that one variant serves."""
        shapes = (self.shape(name) for name in needs.shapes if name in self.tensors)
        values = (self.value(name).tobytes() for name in needs.values if name in self.tensors)
        return needs, self.allowances, *self.tensors, *self.forms.values(), *shapes, *values


class SpecialisingModel(Model):
    """Compiles a variant at the first run that needs it, for no more about the inputs than it must.

    One thread compiles at a time, and others run the variants that there are meanwhile.
    """

    def __init__(self, recipe: Recipe, reason: str) -> None:
        self._outline = Outline.of(recipe)
        self._assumptions = Assumptions.of(recipe)
        self._recipe, self._reason = recipe.kept(), reason
        self._signature = Signature(self._outline.inputs)
        self._variants: OrderedDict[Hashable, Model] = OrderedDict()
        self._needs: tuple[_Needs, ...] = ()
        self._latest: Model | None = None
        self.reset_locks()
        _models.add(self)

    def reset_locks(self) -> None:
        self._looking, self._compiling = threading.Lock(), threading.Lock()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._outline.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outline.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._outline.metadata)

    def run(self, inputs: Mapping[str, Any], *, stream: object = None) -> list[Any]:
        feeds = self._flattened(inputs)
        return self._variant(feeds).run(feeds.tensors, stream=stream)

    def _variant_for(self, inputs: Mapping[str, Any]) -> Model:
        feeds = self._flattened(inputs)
        return variant_for(self._variant(feeds), feeds.tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecialisingModel, (self._recipe, self._reason)

    def save(self, path: str | os.PathLike[str]) -> None:
        raise UnsupportedError(f"The model cannot be saved until this is fixed: {self._reason}.")

    def _state_specs(self) -> tuple[StateSpec, ...]:
        return self._outline.state

    def _native_executable(self) -> None:
        return None

    def _compiled(self) -> Model:
        if self._latest is None:
            raise TensorkilnError(f"The model is not compiled until it is run: {self._reason}.")
        return self._latest

    def _flattened(self, inputs: Mapping[str, Any]) -> _Feeds:
        self._signature.check_names(inputs, ignoring=self._outline.optional)
        optional = (spec for name, spec in self._outline.optional.items() if name in inputs)
        forms: dict[str, Form] = {}
        tensors: dict[str, Any] = {}
        for spec in (*self._outline.inputs, *optional):
            if isinstance(spec, str):
                raise ModelError(spec)
            given, dtype = inputs[spec.name], DTYPES[spec.dtype].numpy
            if given is None and "optional" in spec.kind:
                forms[spec.name] = None
                continue
            held = (
                self._elements(spec, given, inputs)
                if "sequence" in spec.kind
                else {spec.name: given}
            )
            arrays = {n: x if is_on_device(x) else conform(spec, dtype, x) for n, x in held.items()}
            tensors.update(arrays)
            if spec.kind != "tensor" or spec.shape == ("...",):
                forms[spec.name] = tuple((name, len(shape_of(x))) for name, x in arrays.items())
        return _Feeds(forms, tensors, self._assumptions.needed_for(tensors))

    @staticmethod
    def _elements(spec: TensorSpec, given: object, taken: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(given, list | tuple):
            raise InputError(
                f"Input {spec.name!r} is a sequence, which is given as a list of arrays, "
                f"not as {type(given).__name__}."
            )
        elements = {}
        for number, element in enumerate(given):
            name = f"{spec.name}[{number}]"
            while name in taken:
                name += "'"
            elements[name] = element
        return elements

    def _variant(self, feeds: _Feeds) -> Model:
        variant = self._find(feeds)
        if variant is None:
            with self._compiling:
                variant = self._find(feeds) or self._compile(feeds)
        self._latest = variant
        return variant

    def _find(self, feeds: _Feeds) -> Model | None:
        with self._looking:
            for key in map(feeds.key, self._needs):
                if key in self._variants:
                    self._variants.move_to_end(key)
                    return self._variants[key]
        return None

    def _compile(self, feeds: _Feeds) -> Model:
        needs = _Needs()
        while True:
            try:
                variant = self._compile_for(feeds, needs)
                break
            except NeedsSpecialisingError as error:
                sizes = (math.prod(feeds.shape(name)) for name in error.values)
                if max(sizes, default=0) > MAX_SPECIALISED_ELEMENTS:
                    raise UnsupportedError(
                        f"{error}. A model is not specialised on an input of over "
                        f"{MAX_SPECIALISED_ELEMENTS} elements."
                    ) from None
                if needs.widened(error) == needs:
                    raise
                needs = needs.widened(error)
        with self._looking:
            self._needs = tuple(dict.fromkeys((*self._needs, needs)))
            self._variants[feeds.key(needs)] = variant
            if len(self._variants) > MAX_SPECIALISATIONS:
                self._variants.popitem(last=False)
        return variant

    def _compile_for(self, feeds: _Feeds, needs: _Needs) -> Model:
        fixed = {x: shape for x, shape in self._recipe.input_shapes.items() if x in feeds.tensors}
        for name, shape in fixed.items():
            if not fits(found := feeds.shape(name), shape):
                raise InputError(
                    f"Input {name!r} has shape {format_shape(found)}, "
                    f"but the model expects {format_shape(shape)}."
                )
        shapes = fixed | {name: feeds.shape(name) for name in needs.shapes}
        values = {name: feeds.value(name).copy() for name in needs.values}
        # Streams feed the state back through `run`, so a variant need not know of it.
        recipe = self._recipe._replace(input_shapes=shapes, state=None)
        return recipe.model_for(InputFacts(feeds.forms, values, feeds.allowances))


_models: weakref.WeakSet[SpecialisingModel] = weakref.WeakSet()


def _after_fork() -> None:
    """Resets every model's locks, as a thread that held one does not exist in the child."""
    for model in _models:
        model.reset_locks()


os.register_at_fork(after_in_child=_after_fork)
