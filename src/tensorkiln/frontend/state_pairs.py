"""Pairs each input that is state with the output that feeds it in the next run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from tensorkiln.base.errors import InputError
from tensorkiln.base.text import did_you_mean, quote_all
from tensorkiln.frontend.interface import declared_spec, fed_inputs, optional_inputs
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.onnx_core import GraphProto

StateOption: TypeAlias = Mapping[str, str] | str | None
"""What a user gives as `state`: outputs by the inputs that they feed, or "auto"."""

_RESPELLINGS = (
    (r"past_key_values", "present"),
    (r"past_key_values", "present_key_values"),
    (r"(?<![a-z])past(?![a-z])", "present"),
    (r"(?<![a-z])in(?![a-z])", "out"),
    (r"(?<![a-z])input(?![a-z])(?=.)|(?<=.)(?<![a-z])input$", "output"),
    (r"(?<![a-z])(prev|previous|old)(?![a-z])", "next"),
    (r"(?<![a-z])(prev|previous|old)(?![a-z])", "new"),
    (r"^(h|c|state|hidden|cell)(_?)0$", r"\1\2n"),
)
_AFFIXES = ("{}n", "{}_n", "{}_out", "out_{}", "{}_next", "next_{}", "{}_new", "new_{}")


def state_pairs(graph: GraphProto, state: StateOption) -> dict[str, str]:
    """Returns the output for each input that is state, in the order of the model's inputs."""
    if state is None:
        return {}
    inputs = {text(info.name): info for info in fed_inputs(graph)}
    outputs = [text(info.name) for info in graph.output]
    if isinstance(state, str) and state == "auto":
        state = _by_usual_names(list(inputs), outputs)
    if not isinstance(state, Mapping) or not all(isinstance(x, str) for x in state.values()):
        raise InputError(
            f'state is "auto", or a dict from inputs to the outputs that feed them, not {state!r}.'
        )
    for input, output in state.items():
        if any(info.name == input for info in optional_inputs(graph)):
            raise InputError(f"Input {input!r} has an initialiser, so it cannot be state.")
        for kind, name, names in (("input", input, inputs), ("output", output, outputs)):
            if name not in names:
                raise InputError(
                    f"state names the {kind} {name!r}, but the model's {kind}s are "
                    f"{quote_all(names) or 'none'}.{did_you_mean(str(name), names)}"
                )
        if (spec := declared_spec(inputs[input])).kind != "tensor":
            raise InputError(f"Input {input!r} is a {spec.kind}, and only a tensor can be state.")
    if len(set(state.values())) < len(state):
        raise InputError("state gives one output to two inputs.")
    return {input: state[input] for input in inputs if input in state}


def _by_usual_names(inputs: list[str], outputs: list[str]) -> dict[str, str]:
    free = {name.lower(): name for name in outputs}
    pairs = {}
    for input in inputs:
        if found := next((x for x in _usual_outputs(input.lower()) if x in free), None):
            pairs[input] = free.pop(found)
    if not pairs:
        raise InputError(
            'state="auto" found no input and output with names such as past and present, or h and '
            f"hn. The inputs are {quote_all(inputs) or 'none'}, and the outputs "
            f"{quote_all(outputs)}. Give state as a dict from each input to its output."
        )
    return pairs


def _usual_outputs(input: str) -> Iterator[str]:
    for pattern, replacement in _RESPELLINGS:
        if (respelled := re.sub(pattern, replacement, input)) != input:
            yield respelled
    yield from (affixed.format(input) for affixed in _AFFIXES)
