"""Defines the compiled model that users hold."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from tensorkiln.base import host
from tensorkiln.base.errors import InternalError, TensorkilnError
from tensorkiln.base.target_syntax import MAX_CORES
from tensorkiln.runtime.executable import Executable, Runnable, StreamRunnable, open_natively
from tensorkiln.runtime.library import host_mismatch
from tensorkiln.runtime.manifest import Package, StateSpec, TensorSpec
from tensorkiln.runtime.manifest_json import check_manifest
from tensorkiln.runtime.memory import weight_memory
from tensorkiln.runtime.package_file import write_package
from tensorkiln.runtime.results import grouped, output_specs
from tensorkiln.runtime.signature import Signature
from tensorkiln.runtime.stream import Stream


class Model:
    """Runs and saves a compiled model, from `tensorkiln.compile` or `tensorkiln.load`.

    It may be run from several threads at once, and on a CPU after `fork`. One that was compiled
    for another machine can be saved but not run.
    """

    def __init__(self, package: Package, threads: int | None = None) -> None:
        try:
            check_manifest(package.manifest)
        except ValueError as error:
            raise InternalError(f"The manifest is inconsistent: {error}.") from None
        check_threads(threads)
        self._package, self._asked_threads = package, threads
        self._threads = int(threads or package.manifest.threads or host.usable_cores())
        self._executable: Runnable | None = None
        if host_mismatch(package.manifest) is None and not package.manifest.has_device:
            self._executable = Executable(package, self._threads)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Gives each input's `name`, `dtype` and `shape`. Text in a shape is an open dimension."""
        return tuple(x.as_declared() for x in self._package.manifest.inputs if not x.default)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Gives each output's `name`, `dtype` and `shape`, in the order that `run` returns them.

        Text in a shape is an open dimension.
        """
        return tuple(spec.as_declared() for spec in output_specs(self._package.manifest))

    @property
    def metadata(self) -> dict[str, str]:
        """Gives the keys and values that the ONNX file has as its `metadata_props`."""
        return dict(self._package.manifest.metadata)

    def run(self, inputs: Mapping[str, Any], *, stream: object = None) -> list[Any]:
        """Computes the outputs, as new arrays, from a dict of the inputs by name.

        A sequence is a list of arrays, and an empty optional is None. For the target `cuda`, if an
        input is on the GPU then so are the outputs, and `stream` names the stream to run on.
        """
        executable, results = executable_of(self), self._package.manifest.results
        if stream is None:
            tensors = executable.run(inputs)
        elif self._package.manifest.drives_device:
            tensors = cast(StreamRunnable, executable).run_on(stream, inputs)
        else:
            raise TensorkilnError(
                f"This package for {self._package.manifest.target['kind']} cannot run on a stream "
                "that the caller names. Leave stream out."
            )
        return grouped(results, tensors) if results else tensors

    def stream(self, state: Mapping[str, Any] | None = None) -> Stream:
        """Starts a series of runs, each of which gets the state that the one before it left.

        The state starts empty along an axis that grows and otherwise as zeros, but for the arrays
        that `state` gives by their inputs' names.
        """
        return Stream(self, self._state_specs(), state, self._native_executable())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained package for `tensorkiln.load`, all at once or not at all."""
        write_package(self._package, Path(path))

    def _state_specs(self) -> tuple[StateSpec, ...]:
        return self._package.manifest.state

    def _native_executable(self) -> Executable | None:
        """Returns the code that runs in this process for the usual inputs, if there is any yet."""
        return self._executable if isinstance(self._executable, Executable) else None

    def _compiled(self) -> "Model":
        """Returns the model that holds the code. One that specialises gives its latest variant."""
        return self

    def _variant_for(self, inputs: Mapping[str, Any]) -> "Model":
        """Returns the model that holds the code for these inputs, and compiles it if it must."""
        Signature(self._package.manifest.inputs).bind(inputs)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._package, self._asked_threads)

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<tensorkiln.Model from {inputs} to {outputs}>"


def _unpickled(package: Package, threads: int | None) -> Model:
    aligned = weight_memory(package.weights.size)
    aligned[:] = package.weights
    return Model(replace(package, weights=aligned), threads)


def check_threads(threads: object) -> None:
    if threads is not None and not (
        isinstance(threads, Integral) and 1 <= int(threads) <= MAX_CORES
    ):
        raise TensorkilnError(
            f"threads must be a whole number from 1 to {MAX_CORES}, not {threads!r}."
        )


def variant_for(model: Model, inputs: Mapping[str, Any]) -> Model:
    """Returns the compiled model that `run` would use. Internal use only."""
    return model._variant_for(inputs)


def package_of(model: Model) -> Package:
    """Returns the model's manifest, code and weights. Internal use only."""
    return model._compiled()._package


def open_with(model: Model, opener: Callable[[Package, int], Runnable]) -> None:
    """Gives a model that has no way to run on this machine another one. Internal use only."""
    model = model._compiled()
    if model._executable is None:
        model._executable = opener(model._package, model._threads)


def executable_of(model: Model) -> Runnable:
    """Returns the model's running half, which counts launches and times calls. Internal use only.

    A device is opened only now, as compiling needs none. Raises `PackageError` or `DeviceError`
    if this machine cannot run the model.
    """
    model = model._compiled()
    if model._executable is None:
        model._executable = open_natively(model._package, model._threads)
    return model._executable
