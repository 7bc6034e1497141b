"""Runs a refused model in the real ONNX Runtime, if the user has asked for that."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.onnxruntime import errors, original
from tensorkiln.onnxruntime.environment import PROVIDER
from tensorkiln.onnxruntime.options import SessionOptions
from tensorkiln.onnxruntime.values import OrtValue

_VARIABLE = "TENSORKILN_FALLBACK"
_log = logging.getLogger(__package__)


def check_fallback_setting() -> None:
    if (setting := os.environ.get(_VARIABLE, "")) not in ("", original.NAME):
        raise errors.Fail(f"{_VARIABLE} must be {original.NAME!r} or empty, not {setting!r}.")


class OriginalModel:
    """Runs a model in ONNX Runtime, as `Model.run` would."""

    def __init__(
        self,
        native: ModuleType,
        source: Path | bytes,
        options: SessionOptions,
        outputs: Sequence[str],
    ) -> None:
        self._outputs = list(outputs)
        is_file = isinstance(source, Path)
        with _as_our_errors():
            self._options = _native_options(native, options)
            self._calls = [(name, _native_argument(native, list(x))) for name, x in options._calls]
            """Kept because ONNX Runtime only borrows the tensors among these."""
            for method, arguments in self._calls:
                getattr(self._options, method)(*arguments)
            self._session = native.InferenceSession(
                self._options, str(source) if is_file else source, is_file, False
            )
            self._session.initialize_session([PROVIDER], [{}], set())

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        given = {name: value for name, value in inputs.items() if value is not None}
        with _as_our_errors():
            return list(self._session.run(self._outputs, given, None))

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())


def fall_back(
    refusal: ModelError, source: Path | bytes, options: SessionOptions, outputs: Sequence[str]
) -> OriginalModel:
    """Returns the model in ONNX Runtime if the user allows that, and else raises the refusal."""
    subject = repr(str(source)) if isinstance(source, Path) else "the model"
    kind, report = type(errors.translated(refusal)), f"Tensorkiln cannot run {subject}: {refusal}"
    if not os.environ.get(_VARIABLE):
        way_out = f"To let ONNX Runtime run such models, set {_VARIABLE}={original.NAME}."
        raise kind(f"{report}\n{way_out}") from None
    try:
        native = original.native_module()
    except ImportError as error:
        raise kind(f"{report}\nIt cannot fall back either: {error}.") from None
    _log.warning("%s\nFalling back to ONNX Runtime, as %s allows.", report, _VARIABLE)
    return OriginalModel(native, source, options, outputs)


def _native_options(native: ModuleType, options: SessionOptions) -> Any:
    theirs = native.SessionOptions()
    for option in fields(options):
        if (
            option.name.startswith("_")
            or (value := getattr(options, option.name)) == option.default
        ):
            continue
        if isinstance(option.default, IntEnum):
            value = getattr(native, type(option.default).__name__)(int(value))
        setattr(theirs, option.name, value)
    return theirs


def _native_argument(native: ModuleType, argument: object) -> Any:
    if isinstance(argument, list):
        return [_native_argument(native, x) for x in argument]
    if not isinstance(argument, OrtValue):
        return argument
    host = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    value = native.OrtValue.ortvalue_from_numpy(argument.numpy(), host)
    # The extension knows its Python wrapper by these two names.
    return type("OrtValue", (), {"_ortvalue": value})()


@contextmanager
def _as_our_errors() -> Iterator[None]:
    """Raises the stand-in's type of the same name, as that is the one that callers catch."""
    try:
        yield
    except Exception as error:
        if ours := errors.named(type(error).__name__):
            raise ours(str(error)) from None
        raise
