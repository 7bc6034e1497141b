"""Answers ONNX Runtime's questions about the installation, and checks requests for providers."""

import warnings
from collections.abc import Sequence

API_VERSION = "1.32.0"
"""The release of ONNX Runtime whose API this follows. Libraries test it to choose features."""

PROVIDER = "CPUExecutionProvider"
"""Inputs and outputs are in the host's memory on any target, which is what callers take it for."""


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def disable_telemetry_events() -> None:
    """Does nothing, as there is no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing, as there is no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Does nothing. The only log is Python's `tensorkiln.onnxruntime`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing. The only log is Python's `tensorkiln.onnxruntime`."""


def preload_dlls(*_: object, **__: object) -> None:
    """Does nothing, as a target finds its own libraries."""


def set_seed(seed: int) -> None:
    """Warns that it does nothing. Scripts call it whether or not their models draw numbers."""
    warnings.warn(
        "Tensorkiln ignores set_seed. A random operator follows its own `seed` attribute.",
        stacklevel=2,
    )


def check_providers(providers: object, options: object) -> None:
    """Raises `ValueError` for a malformed request, and warns of each provider that is absent."""
    if providers is None:
        return
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        raise ValueError(f"providers must be a list, not {providers!r}.")
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise ValueError("provider_options must be a list with a dict for each provider.")
        providers = list(zip(providers, options, strict=True))
    for provider in providers:
        match provider:
            case str(name) | (str(name), dict()):
                if name != PROVIDER:
                    warnings.warn(
                        f"The provider {name!r} is not available. Tensorkiln runs the model on "
                        "the target that TENSORKILN_TARGET names, which by default is this CPU.",
                        stacklevel=3,
                    )
            case _:
                raise ValueError(f"A provider is a name, or a name and a dict, not {provider!r}.")
