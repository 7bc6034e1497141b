"""Compiles models for the usual inputs, and again if a run gives others.

The usual inputs leave each initialiser as it is, and give equal sizes to dimensions of one name.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tensorkiln.base.errors import ModelError, SignatureError
from tensorkiln.base.input_facts import InputAllowances
from tensorkiln.base.remembering import remembered
from tensorkiln.recipe import Recipe
from tensorkiln.runtime.devices.dlpack import shape_of
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.manifest import StateSpec, TensorSpec
from tensorkiln.runtime.model import Model

_Result = TypeVar("_Result")
_USUAL = InputAllowances()


class Assumptions:
    """Tells how a run's inputs depart from what the model declares."""

    def __init__(
        self, optional: Iterable[str], repeated: Mapping[str, Sequence[str | None]]
    ) -> None:
        """Takes the inputs that may be fed, and by input, each axis's name if others have it."""
        self._optional, self._repeated = frozenset(optional), repeated

    @classmethod
    def of(cls, recipe: Recipe) -> Assumptions:
        def read() -> dict[str, Any]:
            from tensorkiln.outline import assumptions_of

            return assumptions_of(recipe.source.loaded().proto.graph, recipe.input_shapes)

        return cls(**remembered(recipe.question("assumptions"), read))

    def __bool__(self) -> bool:
        return bool(self._optional or self._repeated)

    def needed_for(self, inputs: Mapping[str, Any]) -> InputAllowances:
        """Returns the allowances that the inputs need: none if they are usual, or not a dict."""
        if not isinstance(inputs, Mapping):
            return _USUAL
        sizes: dict[str | None, set[int]] = {}
        for input, names in self._repeated.items():
            with suppress(KeyError, ValueError):  # The model says what is wrong with the input.
                for name, size in zip(names, shape_of(inputs[input]), strict=False):
                    sizes.setdefault(name, set()).add(size)
        unequal = frozenset(name for name, found in sizes.items() if name and len(found) > 1)
        return InputAllowances(unequal, self._optional.intersection(inputs))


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

    def run(self, inputs: Mapping[str, Any], *, stream: object = None) -> list[Any]:
        return self._serve(inputs, lambda build: build.run(inputs, stream=stream))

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
