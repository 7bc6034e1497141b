"""Compiles models for the usual inputs, and again if a run gives others.

The usual inputs leave each initialiser as it is, and give equal sizes to dimensions of one name.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from onnx import GraphProto

from tensorkiln.base.errors import ModelError, SignatureError
from tensorkiln.frontend.dimension_names import is_a_name
from tensorkiln.frontend.inputs import sizes_by_name
from tensorkiln.frontend.interface import InputAllowances, declared_spec, optional_inputs
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.manifest import StateSpec, TensorSpec
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.signature import InputShapes

_Result = TypeVar("_Result")
_USUAL = InputAllowances()


class Assumptions:
    """Tells how a run's inputs depart from what the model declares."""

    def __init__(self, graph: GraphProto, input_shapes: InputShapes) -> None:
        self._optional = frozenset(x.name for x in optional_inputs(graph)).difference(input_shapes)
        self._shapes: dict[str, tuple[int | str, ...]] = {}
        for info in graph.input:
            with suppress(ModelError):  # An initialiser needs no declaration until it is fed.
                self._shapes[info.name] = declared_spec(info).shape
        uses, open_names = Counter[str](), set()
        for input, shape in self._shapes.items():
            for name, size in zip(shape, input_shapes.get(input, shape), strict=False):
                if isinstance(name, str) and is_a_name(name):
                    uses[name] += 1
                    open_names |= {name} if size in (name, None, -1) else set()
        self._repeated = frozenset(name for name in open_names if uses[name] > 1)

    def __bool__(self) -> bool:
        return bool(self._optional or self._repeated)

    def needed_for(self, inputs: Mapping[str, Any]) -> InputAllowances:
        """Returns the allowances that the inputs need: none if they are usual, or not a dict."""
        if not isinstance(inputs, Mapping):
            return _USUAL
        pairs = []
        for name, declared in self._shapes.items():
            with suppress(KeyError, ValueError):  # The model says what is wrong with the input.
                pairs.append((declared, np.shape(inputs[name])))
        unequal = {name for name, sizes in sizes_by_name(pairs).items() if len(sizes) > 1}
        return InputAllowances(self._repeated & unequal, self._optional.intersection(inputs))


class AssumingModel(Model):
    """Runs the usual inputs at full speed, and all others through one more general build."""

    def __init__(
        self, usual: Model, assumptions: Assumptions, compile: Callable[[InputAllowances], Model]
    ) -> None:
        self._usual, self._assumptions, self._compile = usual, assumptions, compile
        self._general = (_USUAL, usual)
        """Replaced whole, so that threads need no lock. Two may then compile the same build."""
        self._proven = usual
        """The most general build that a run has gone through. It is the one to save."""
        self._unusual: set[InputAllowances] = set()
        """Runs that need these have failed in the usual build, and no longer try it."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._usual.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._usual.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return self._usual.metadata

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._serve(inputs, lambda build: build.run(inputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        self._proven.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._proven.__reduce__()

    def _state_specs(self) -> tuple[StateSpec, ...]:
        return self._usual._state_specs()

    def _native_executable(self) -> Executable | None:
        return self._usual._native_executable()

    def _compiled(self) -> Model:
        return self._proven._compiled()

    def _variant_for(self, inputs: Mapping[str, Any]) -> Model:
        return self._serve(inputs, lambda build: build._variant_for(inputs))

    def _serve(self, inputs: Mapping[str, Any], use: Callable[[Model], _Result]) -> _Result:
        """Uses the usual build if it takes the inputs, and otherwise the general one."""
        needed = self._assumptions.needed_for(inputs) if self._unusual else _USUAL
        if needed not in self._unusual:
            try:
                return use(self._usual)
            except (SignatureError, ModelError):
                if not (needed := self._assumptions.needed_for(inputs)):
                    raise
        allowances, general = self._general
        wider = InputAllowances(allowances.unequal | needed.unequal, allowances.fed | needed.fed)
        if wider != allowances:
            general = self._compile(wider)
            self._general = wider, general
        result = use(general)
        self._proven = general
        self._unusual.add(needed)
        return result
