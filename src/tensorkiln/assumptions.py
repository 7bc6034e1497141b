"""Models that are compiled for the usual inputs, and again if a run gives others.

The usual inputs leave each initialiser as it is, and give equal sizes to dimensions of one name.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import GraphProto

from tensorkiln.base.errors import ModelError, SignatureError
from tensorkiln.frontend.dimension_names import is_a_name
from tensorkiln.frontend.inputs import sizes_by_name
from tensorkiln.frontend.interface import Allowances, declared_spec, optional_inputs
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.signature import InputShapes


class Assumptions:
    """What a model declares that a run is free to depart from."""

    def __init__(self, graph: GraphProto, input_shapes: InputShapes) -> None:
        self._optional = {info.name for info in optional_inputs(graph)} - input_shapes.keys()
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
        self._repeated = {name for name in open_names if uses[name] > 1}

    def __bool__(self) -> bool:
        return bool(self._optional or self._repeated)

    def widened(self, allowances: Allowances, inputs: Mapping[str, Any]) -> Allowances:
        """Returns the allowances with those that these inputs need."""
        pairs = []
        for name, declared in self._shapes.items():
            with suppress(KeyError, ValueError):  # The model says what is wrong with the input.
                pairs.append((declared, np.shape(inputs[name])))
        unequal = {name for name, sizes in sizes_by_name(pairs).items() if len(sizes) > 1}
        return Allowances(
            allowances.unequal | (unequal & self._repeated),
            allowances.fed | (self._optional & inputs.keys()),
        )


class AssumingModel(Model):
    """Runs the usual inputs at full speed, and all others through one more general build."""

    def __init__(
        self, usual: Model, assumptions: Assumptions, compile: Callable[[Allowances], Model]
    ) -> None:
        self._usual, self._assumptions, self._compile = usual, assumptions, compile
        self._general = (Allowances(), usual)
        """Replaced whole, so that threads need no lock. Two may then compile the same build."""
        self._proven = usual
        """The most general build that a run has gone through. It is the one to save."""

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
        try:
            return self._usual.run(inputs)
        except (SignatureError, ModelError):
            if (general := self._general_for(inputs)) is None:
                raise
        outputs = general.run(inputs)
        self._proven = general
        return outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        self._proven.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._proven.__reduce__()

    def _compiled(self) -> Model:
        return self._proven._compiled()

    def _variant_for(self, inputs: Mapping[str, Any]) -> Model:
        try:
            return self._usual._variant_for(inputs)
        except (SignatureError, ModelError):
            if (general := self._general_for(inputs)) is None:
                raise
        return general._variant_for(inputs)

    def _general_for(self, inputs: Mapping[str, Any]) -> Model | None:
        """Returns None if the inputs are usual ones, and so are simply wrong."""
        if not isinstance(inputs, Mapping) or not self._assumptions.widened(Allowances(), inputs):
            return None
        allowances, general = self._general
        if (wider := self._assumptions.widened(allowances, inputs)) != allowances:
            general = self._compile(wider)
            self._general = wider, general
        return general
