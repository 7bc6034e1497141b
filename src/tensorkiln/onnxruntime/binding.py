"""Binds a session's inputs and outputs to memory that the caller keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.text import format_shape
from tensorkiln.onnxruntime.element_types import stored_type
from tensorkiln.onnxruntime.values import OrtValue, check_on_host, content_of
from tensorkiln.runtime.memory import array_at

if TYPE_CHECKING:
    from tensorkiln.onnxruntime.options import RunOptions
    from tensorkiln.onnxruntime.session import InferenceSession


class IOBinding:
    """Holds the tensors for `run_with_iobinding`.

    Inputs are read where they lie. A result is copied to its memory after the run, so an input and
    an output may share some.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = {x.name for x in inputs}
        self._inputs: dict[str, object] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._in_callers_memory: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"The model has no input {name!r}.")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_on_host(device_type)
        self.bind_cpu_input(name, _callers_array(name, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output. Without `buffer_ptr`, each run gives it new memory."""
        check_on_host(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._in_callers_memory.discard(name)
        elif element_type is None or shape is None:
            raise ValueError("An output with a buffer_ptr needs an element_type and a shape.")
        else:
            array = _callers_array(name, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, OrtValue(array))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._in_callers_memory.add(name)

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order that they were bound in."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        contents = map(content_of, self._outputs.values())
        return [x.copy() if isinstance(x, np.ndarray) else x for x in contents]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._in_callers_memory.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing, as the host's memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """Does nothing, as the host's memory is always up to date."""

    def _run(self, session: InferenceSession, options: RunOptions | None) -> None:
        """Runs the session. As in ONNX Runtime, any failure of the run is a `RuntimeError`."""
        if session is not self._session:
            raise ValueError("The IOBinding belongs to another session.")
        if not (names := list(self._outputs)):
            raise RuntimeError("No output is bound.")
        try:
            results = dict(zip(names, session.run(names, self._inputs, options), strict=True))
        except (TensorkilnError, ValueError) as error:
            raise RuntimeError(str(error)) from error
        for name in self._in_callers_memory:
            bound, result = self._outputs[name].numpy(), np.asarray(results[name])
            if (bound.dtype, bound.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"Output {name!r} is {result.dtype}{format_shape(result.shape)}, "
                    f"but is bound to {bound.dtype}{format_shape(bound.shape)}."
                )
        for name, result in results.items():
            if name in self._in_callers_memory:
                self._outputs[name].numpy()[...] = result
            else:
                self._outputs[name] = OrtValue(result)


def _callers_array(name: str, element_type: Any, shape: Sequence[int], address: int) -> Array:
    sizes = tuple(map(int, shape))
    if min(sizes, default=0) < 0 or (not address and 0 not in sizes):
        raise RuntimeError(f"{name!r} cannot have the shape {format_shape(sizes)} at {address:#x}.")
    return array_at(address, sizes, stored_type(element_type))
