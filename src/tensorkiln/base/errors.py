"""The errors that a user can cause, and the one that only a compiler fault can."""

from collections.abc import Iterator
from contextlib import contextmanager


class TensorkilnError(Exception):
    """The base of every error that a user can cause."""


class ModelError(TensorkilnError):
    """The model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that Tensorkiln does not offer."""


class InputError(TensorkilnError):
    """The inputs, or the shapes given for them, do not fit the model."""


class SignatureError(InputError):
    """The inputs' names or shapes are not those that the model was compiled for."""


class TargetError(TensorkilnError):
    """The target is malformed, unknown or unavailable."""


class PackageError(TensorkilnError):
    """The package is damaged, or cannot run on this machine."""


class ScheduleError(TensorkilnError):
    """A schedule step is illegal."""


class DatabaseError(TensorkilnError):
    """A tuning database is missing, cannot be written, or is from a newer release."""


class DeviceError(TensorkilnError):
    """A device, or the machine to measure on, cannot be reached or cannot run the target."""


class ToolError(TensorkilnError):
    """A program that the work needs, such as a linker or an emulator, is missing or has failed."""


class InternalError(Exception):
    """The compiler broke one of its own invariants."""


@contextmanager
def within_memory(work: str) -> Iterator[None]:
    """Reports a lack of memory for some work on a model, such as "compile the model"."""
    try:
        yield
    except MemoryError as error:
        raise UnsupportedError(f"There is no memory to {work}. {error}".rstrip()) from None
