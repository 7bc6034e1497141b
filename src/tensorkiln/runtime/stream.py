"""Runs a model step by step, and keeps its state between the steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import InputError, SignatureError, TensorkilnError
from tensorkiln.base.forking import ForkSafeLock
from tensorkiln.base.text import quote_all
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.grown_state import GrownState
from tensorkiln.runtime.manifest import InputAxis, StateSpec
from tensorkiln.runtime.results import grouped
from tensorkiln.runtime.signature import Signature, conform

if TYPE_CHECKING:
    from tensorkiln.runtime.model import Model


class Stream:
    """Runs a model on one sequence of inputs, and feeds its state back. `Model.stream` makes one.

    Streams share nothing but the model. Threads that use the same stream take turns.
    """

    def __init__(
        self,
        model: Model,
        specs: Sequence[StateSpec],
        state: Mapping[str, Any] | None,
        executable: Executable | None,
    ) -> None:
        if not specs:
            raise TensorkilnError(
                'The model has no state. Compile it with state="auto", or with a dict from each '
                "input to the output that feeds it."
            )
        self._model, self._specs = model, {spec.input: spec for spec in specs}
        self._inputs = {spec.name: spec for spec in model.inputs}
        positions = {spec.name: number for number, spec in enumerate(model.outputs)}
        self._fed_back = {spec.input: positions[spec.output] for spec in specs}
        kept = set(self._fed_back.values())
        self._returned = [number for number in range(len(model.outputs)) if number not in kept]
        self._signature = Signature([x for x in model.inputs if x.name not in self._specs])
        self._first = self._checked({} if state is None else state)
        self._arrays = self._first
        """Replaced whole, so that a run that fails leaves it as it was."""
        self._grown: GrownState | None = None
        """From the first run on, it has the state that grows in place, and the arrays the rest."""
        self._executable = executable
        self._turn, self._is_running = ForkSafeLock(), False

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Computes the outputs that are not state, from the inputs that are not state."""
        if not isinstance(inputs, Mapping):
            self._signature.check_names(inputs)
        if clashing := [name for name in inputs if name in self._specs]:
            raise SignatureError(
                f"The stream itself feeds {quote_all(clashing)}. To set the state, start a stream "
                "with it."
            )
        with self._turn:
            self._check_idle()
            try:
                self._is_running = True
                outputs = self._run_in_place(inputs) or self._run_and_feed_back(inputs)
            finally:
                self._is_running = False
        return [outputs[position] for position in self._returned]

    def reset(self) -> None:
        """Goes back to the state that the stream started with."""
        with self._turn:
            self._check_idle()
            self._arrays, self._grown = self._first, None

    @property
    def state(self) -> dict[str, Array]:
        """Gives a copy of the state, by the inputs' names. Before a run, an open batch is 1."""
        with self._turn:
            self._check_idle()
            arrays = {name: np.asarray(x).copy() for name, x in self._completed({}).items()}
            arrays |= self._grown.arrays() if self._grown else {}
        return {name: arrays[name] for name in self._specs}

    def _check_idle(self) -> None:
        """Refuses a signal handler, or a forked child, that finds a run half done."""
        if self._is_running:
            raise TensorkilnError("The stream is in the middle of a run.")

    def _run_in_place(self, inputs: Mapping[str, Any]) -> list[Any] | None:
        """Runs without a copy of the state that grows, or returns None if that cannot be done."""
        executable = self._executable
        if not (executable and executable.state_frame):
            return None
        state = self._completed(inputs)
        fed = {name: state[name] for name in executable.state_frame.copied}
        try:
            grown = self._grown or GrownState(executable.state_frame, state)
            grown.begin()
            try:
                outputs = executable.run({**inputs, **fed}, state=grown)
                if results := executable.manifest.results:
                    outputs = grouped(results, outputs)
                arrays, sizes = self._following(fed, outputs), grown.sizes_after_call()
            except BaseException:
                grown.undo()
                raise
        except SignatureError:  # The model says what is wrong, or has a more general build.
            return None
        self._arrays, self._grown, grown.sizes = arrays, grown, sizes
        return outputs

    def _run_and_feed_back(self, inputs: Mapping[str, Any]) -> list[Any]:
        state = self._completed(inputs) | (self._grown.arrays() if self._grown else {})
        outputs = self._model.run({**inputs, **state})
        self._arrays, self._grown = self._following(state, outputs), None
        if self._executable:  # If a more general build has served this run, the state grows there.
            self._executable = self._model._compiled()._native_executable()
        return outputs

    def _following(self, state: Mapping[str, Array], outputs: list[Any]) -> dict[str, Array]:
        return {
            name: _next(self._specs[name], array, outputs[self._fed_back[name]])
            for name, array in state.items()
        }

    def _checked(self, state: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(state, Mapping):
            raise InputError(f"State is a dict from name to array, not {type(state).__name__}.")
        if unknown := [name for name in state if name not in self._specs]:
            raise InputError(
                f"The model has no state {quote_all(unknown)}. It has {quote_all(self._specs)}."
            )
        arrays = {}
        for name, value in state.items():
            spec = self._inputs[name]
            arrays[name] = conform(spec, DTYPES[spec.dtype].numpy, value).copy()
            Signature([spec]).bind_shape(spec, arrays[name].shape, {})
        return arrays

    def _completed(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Returns the arrays, with zeros that suit these inputs for any state that has no value."""
        if self._grown or len(self._arrays) == len(self._specs):
            return self._arrays
        return {
            name: self._arrays[name] if name in self._arrays else self._zeros(spec, inputs)
            for name, spec in self._specs.items()
        }

    def _zeros(self, spec: StateSpec, inputs: Mapping[str, Any]) -> Array:
        shape = [size if isinstance(size, int) else _size(size, inputs) for size in spec.start]
        return np.zeros(shape, DTYPES[self._inputs[spec.input].dtype].numpy)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A stream cannot be copied. Start another with `model.stream(stream.state)`."
        )

    def __repr__(self) -> str:
        return f"<tensorkiln stream with the state {quote_all(self._specs)}>"


def _size(source: InputAxis, inputs: Mapping[str, Any]) -> int:
    try:
        return int(np.shape(inputs[source.input])[source.axis])
    except (LookupError, TypeError, ValueError, RuntimeError):
        return 1  # A run then says what is wrong with the input.


def _next(spec: StateSpec, before: Array, after: Array) -> Array:
    """Returns the next state. An output with an empty batch means that it has not changed."""
    if 0 in after.shape and any(
        now == 0 != then and start != 0
        for now, then, start in zip(after.shape, before.shape, spec.start, strict=False)
    ):
        return before
    return after
