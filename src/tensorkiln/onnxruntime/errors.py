"""Defines ONNX Runtime's exception types. Here each is also a `TensorkilnError`."""

from tensorkiln.base.errors import InputError, ModelError, TensorkilnError, UnsupportedError


class Fail(TensorkilnError):
    """Reports a failure that has no type of its own, such as a bad target."""


class InvalidArgument(TensorkilnError):
    """Reports that a run's inputs or output names do not fit the model."""


class NoSuchFile(TensorkilnError):
    """Reports that the model's file cannot be opened."""


class InvalidProtobuf(TensorkilnError):
    """Reports that the data is not an ONNX model."""


class InvalidGraph(TensorkilnError):
    """Reports that the model breaks the ONNX specification."""


class NotImplemented(TensorkilnError):
    """Reports that the model or an option asks for something that Tensorkiln does not offer."""


# The rest are never raised. Callers import them to name them in `except`.


class DeviceReset(TensorkilnError): ...


class EngineError(TensorkilnError): ...


class EPFail(TensorkilnError): ...


class ModelLoadCanceled(TensorkilnError): ...


class ModelLoaded(TensorkilnError): ...


class ModelRequiresCompilation(TensorkilnError): ...


class NoModel(TensorkilnError): ...


class NotFound(TensorkilnError): ...


class RuntimeException(TensorkilnError): ...


def named(name: str) -> type[TensorkilnError] | None:
    """Returns the type that has this name in ONNX Runtime, if it has one."""
    found = globals().get(name)
    return found if isinstance(found, type) and found.__module__ == __name__ else None


def translated(error: TensorkilnError) -> TensorkilnError:
    """Returns the same report as the type that ONNX Runtime's callers expect for it."""
    if named(type(error).__name__):
        return error
    for ours, theirs in (
        (InputError, InvalidArgument),
        (UnsupportedError, NotImplemented),
        (ModelError, InvalidGraph),
    ):
        if isinstance(error, ours):
            return theirs(str(error))
    return Fail(str(error))
