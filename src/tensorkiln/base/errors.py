"""Defines the errors that a user can cause, and the one that only a compiler fault can."""

from collections.abc import Iterator
from contextlib import contextmanager


class TensorkilnError(Exception):
    """Serves as the base of every error that a user can cause."""


class ModelError(TensorkilnError):
    """Reports that the model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(ModelError):
    """Reports that the model is valid, but uses something that Tensorkiln does not offer."""


class InputError(TensorkilnError):
    """Reports that the inputs, or the shapes given for them, do not fit the model."""


class SignatureError(InputError):
    """Reports that the inputs' names or shapes are not those that the model was compiled for."""


class TargetError(TensorkilnError):
    """Reports that the target is malformed, unknown or unavailable."""


class PackageError(TensorkilnError):
    """Reports that the package is damaged, or cannot run on this machine."""


class ScheduleError(TensorkilnError):
    """Reports that a schedule step is illegal."""


class DatabaseError(TensorkilnError):
    """Reports that a tuning database is missing, cannot be written, or is from a newer release."""


class DeviceError(TensorkilnError):
    """Reports that a device or a measuring machine cannot be reached, or cannot run the target."""


class ToolError(TensorkilnError):
    """Reports that a needed program, such as a linker or an emulator, is missing or has failed."""


class InternalError(Exception):
    """Reports that the compiler broke one of its own invariants."""


@contextmanager
def within_memory(work: str) -> Iterator[None]:
    """Reports a lack of memory for some work on a model, such as "compile the model"."""
    try:
        yield
    except MemoryError as error:
        raise UnsupportedError(f"There is no memory to {work}. {error}".rstrip()) from None
