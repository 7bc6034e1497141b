"""Defines the session, which compiles a model and runs it as ONNX Runtime's would."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln import api
from tensorkiln.base.errors import ModelError, TensorkilnError, UnsupportedError
from tensorkiln.base.target_syntax import HOST_KIND, parse_target
from tensorkiln.base.text import quote_all
from tensorkiln.onnxruntime import errors
from tensorkiln.onnxruntime.binding import IOBinding
from tensorkiln.onnxruntime.description import (
    DeclaredValue,
    ModelMetadata,
    NodeArg,
    describe,
    with_inferred,
)
from tensorkiln.onnxruntime.environment import PROVIDER, check_providers
from tensorkiln.onnxruntime.fallback import OriginalModel, check_fallback_setting, fall_back
from tensorkiln.onnxruntime.feeds import FeedConverter
from tensorkiln.onnxruntime.options import RunOptions, SessionOptions, pairs_given, refuse_unmet
from tensorkiln.onnxruntime.values import OrtValue
from tensorkiln.runtime.model import Model


class InferenceSession:
    """Compiles a model for `TENSORKILN_TARGET`, and runs it from any number of threads at once.

    Further keywords, such as `disabled_optimizers`, are accepted and do nothing.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"A model is a path or bytes, not {type(path_or_bytes).__name__}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be this module's SessionOptions: {sess_options!r}")
        check_providers(providers, provider_options)
        check_fallback_setting()
        # Optimum and others read these three.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)

        self._description = declared = describe(self._source)
        self._positions = {x.name: position for position, x in enumerate(declared.outputs)}
        self._feeds = FeedConverter(declared.inputs, declared.initialised)
        self._inputs = _overridden(declared.inputs, options)
        self._outputs = _overridden(declared.outputs, options)
        self._engine: Model | OriginalModel
        try:
            self._engine = model = self._compile()
        except ModelError as refusal:
            self._fall_back(refusal)
        except TensorkilnError as error:
            raise errors.translated(error) from None
        else:
            pairs = zip(self._outputs, model.outputs, strict=True)
            self._outputs = [with_inferred(x, compiled, self._inputs) for x, compiled in pairs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the outputs with these names, or all of them if none is given."""
        feeds = self._feeds.convert(input_feed)
        positions = self._positions_of(output_names) if output_names else None
        if run_options is not None:
            _stop_if_told(run_options)
        try:
            outputs = self._engine.run(feeds)
        except UnsupportedError as refusal:  # A model that specialises compiles as it runs.
            self._fall_back(refusal)
            outputs = self._engine.run(feeds)
        except TensorkilnError as error:
            raise errors.translated(error) from None
        if run_options is not None:
            _stop_if_told(run_options)
        return outputs if positions is None else [outputs[position] for position in positions]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls back with the outputs, `user_data` and any error."""
        feeds = self._feeds.convert(input_feed)

        def run_and_call_back() -> None:
            try:
                outputs, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller may be waiting for the call, whatever happens.
                outputs, failure = [], str(error) or repr(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=run_and_call_back).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._description.initialised]

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Does nothing. It is about falling back from one provider to another."""

    def enable_fallback(self) -> None:
        """Does nothing. It is about falling back from one provider to another."""

    def end_profiling(self) -> str:
        """Returns the profile's path, which is empty unless the session fell back."""
        return self._engine.end_profiling() if isinstance(self._engine, OriginalModel) else ""

    def _compile(self) -> Model:
        refuse_unmet(self._sess_options)
        threads = max(self._sess_options.intra_op_num_threads, 0) or None
        kind, target = parse_target(os.environ.get("TENSORKILN_TARGET") or HOST_KIND)
        if threads and kind == HOST_KIND:
            target.setdefault("num-cores", threads)
        shapes = {
            fixed.name: [size if isinstance(size, int) else None for size in fixed.shape or ()]
            for fixed, declared in zip(self._inputs, self._description.inputs, strict=True)
            if fixed != declared
        }
        return api.compile(self._source, {"kind": kind, **target}, shapes or None, threads=threads)

    def _fall_back(self, refusal: ModelError) -> None:
        names = [x.name for x in self._outputs]
        self._engine = fall_back(refusal, self._source, self._sess_options, names)

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as {[names]}.")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise errors.InvalidArgument(
                f"The model has no output {error}. It gives {quote_all(self._positions)}."
            ) from None


def _overridden(values: Sequence[DeclaredValue], options: SessionOptions) -> list[DeclaredValue]:
    by_name = pairs_given(options, "add_free_dimension_override_by_name")
    by_denotation = pairs_given(options, "add_free_dimension_override_by_denotation")
    return [value.with_sizes(by_name, by_denotation) for value in values]


def _stop_if_told(options: RunOptions) -> None:
    if options.terminate:
        raise errors.Fail("The run was given up, as its options' terminate flag is set.")
