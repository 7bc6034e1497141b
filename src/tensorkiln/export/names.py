"""Makes and checks an exported model's name, which starts those of its files and C functions."""

import ctypes
import re

from tensorkiln.base.errors import TensorkilnError

_FUNCTIONS = ("create", "inputs", "outputs", "run", "last_error", "destroy")
_OUR_OWN = ("tk", "tk_pool")
_LONGEST = 100


def public_symbols(name: str) -> list[str]:
    return [f"{name}_{function}" for function in _FUNCTIONS]


def name_from(text: str) -> str:
    """Returns a valid name that resembles any text, such as a file's stem."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[: _LONGEST // 2]
    return name if _problem(name) is None else f"model_{name}".rstrip("_")


def check_name(name: str) -> None:
    if problem := _problem(name):
        raise TensorkilnError(f"The name {name!r} {problem}. Choose another with --name.")


def _problem(name: str) -> str | None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _LONGEST:
        return f"is not a letter and then up to {_LONGEST - 1} letters, digits and underscores"
    if name in _OUR_OWN:
        return "is one that the generated code uses itself"
    # A library that exported timer_create would replace the C library's for the whole process.
    if taken := [symbol for symbol in public_symbols(name) if hasattr(ctypes.CDLL(None), symbol)]:
        return f"would clash with the C library's {taken[0]}"
    return None
