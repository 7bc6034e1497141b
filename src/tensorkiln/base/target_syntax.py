"""The spellings of a target: TVM's string form and JSON, and the options that each kind takes."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from tensorkiln.base import vta
from tensorkiln.base.errors import TargetError
from tensorkiln.base.text import did_you_mean

OptionValue: TypeAlias = str | int | tuple[str, ...]

MAX_CORES = 1024


def _text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise TargetError(f"The target option -{option} takes a name, not {value!r}.")
    return value


def _count(least: int, most: int, option: str, value: object) -> int:
    count = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value
    if type(count) is not int or not least <= count <= most:
        raise TargetError(
            f"The target option -{option} takes a whole number from {least} to {most}, "
            f"not {value!r}."
        )
    return count


def _cuda_arch(option: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("sm_[1-9][0-9]{1,2}", value):
        raise TargetError(f"The target option -{option} takes a name like sm_90, not {value!r}.")
    return value


def _switch(option: str, value: object) -> int:
    if str(value).lower() not in ("0", "1", "false", "true"):
        raise TargetError(f"The target option -{option} takes 0 or 1, not {value!r}.")
    return int(str(value).lower() in ("1", "true"))


def _names(option: str, value: object) -> tuple[str, ...]:
    entries = [entry.strip() for entry in value.split(",")] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str) and entry for entry in entries
    ):
        raise TargetError(f"The target option -{option} takes a list of names, not {value!r}.")
    return tuple(entries)


_Readers: TypeAlias = dict[str, Callable[[str, object], OptionValue]]

_GPU_OPTIONS: _Readers = {
    "device": _text,
    "libs": _names,
    "max-shared-memory-per-block": partial(_count, 16 << 10, 1 << 20),
    "max-threads-per-block": partial(_count, 32, 1024),
    "mtriple": _text,
}

CPU_OPTIONS: _Readers = {
    "device": _text,
    "mattr": _names,
    "mcpu": _text,
    "mtriple": _text,
    "num-cores": partial(_count, 1, MAX_CORES),
    "winograd": _switch,
}

KINDS: dict[str, _Readers] = {
    "llvm": {**CPU_OPTIONS, "libs": _names},
    "opencl": _GPU_OPTIONS,
    "cuda": {
        "arch": _cuda_arch,
        **_GPU_OPTIONS,
        "max-shared-memory-per-block": partial(_count, 16 << 10, 48 << 10),
    },
    "vta": {
        **CPU_OPTIONS,
        "config": _text,
        **dict.fromkeys(vta.SIZES, partial(_count, 0, 30)),
        **dict.fromkeys(vta.INSTRUCTIONS, _switch),
        "virtual-threads": partial(_count, 1, 2),
    },
}
"""For each kind of target, its options and how to read each one's value."""


def parse_target(description: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind of a target, and its options sorted by name."""
    if isinstance(description, str) and not description.lstrip().startswith("{"):
        kind, *words = _split_words(description)
        return kind, _read_options(kind, _pair_words(words))

    fields = dict(_load_json(description) if isinstance(description, str) else description)
    if not isinstance(fields.get("kind"), str):
        raise TargetError('A target in JSON needs a kind, as in {"kind": "llvm"}.')
    kind = fields.pop("kind")
    return kind, _read_options(kind, fields.items())


def format_target(fields: Mapping[str, Any]) -> str:
    """The canonical string for a target's JSON form."""
    words = [fields["kind"]]
    for option, value in sorted(fields.items()):
        if option != "kind":
            text = ",".join(value) if isinstance(value, list | tuple) else str(value)
            words.append(f"-{option}={shlex.quote(text)}")
    return " ".join(words)


def _load_json(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text, object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        raise TargetError(f"The target is not valid JSON: {error}.") from None


def _without_repeats(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for option, value in pairs:
        if option in fields:
            raise TargetError(f"The target gives the option {option!r} twice.")
        fields[option] = value
    return fields


def _split_words(text: str) -> list[str]:
    try:
        pieces = shlex.split(text)
    except ValueError as error:
        raise TargetError(f"Cannot read the target {text!r}: {str(error).lower()}.") from None
    if not pieces:
        raise TargetError("The target is empty. For this CPU, use 'llvm'.")
    words = pieces[:1]
    for piece in pieces[1:]:
        # A list goes on after a comma and a space, unless what follows is plainly an option.
        if words[-1].endswith(",") and "=" not in piece:
            words[-1] += piece
        else:
            words.append(piece)
    return words


def _pair_words(words: list[str]) -> Iterable[tuple[str, object]]:
    """Reads `-option=value` and `-option value`."""
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            raise TargetError(f"Expected a target option such as -mcpu=haswell, not {word!r}.")
        option, equals, value = word.lstrip("-").partition("=")
        yield option, value if equals else next(remaining, "")


def _read_options(kind: str, pairs: Iterable[tuple[str, object]]) -> dict[str, OptionValue]:
    if kind not in KINDS:
        raise TargetError(
            f"The target kind {kind!r} is not offered. The kinds are: {', '.join(KINDS)}."
        )
    readers = KINDS[kind]
    options = {}
    for option, value in _without_repeats(pairs).items():
        if option not in readers:
            raise TargetError(
                f"The target {kind} has no option {option!r}.{did_you_mean(str(option), readers)} "
                f"Its options are: {', '.join(f'-{known}' for known in sorted(readers))}."
            )
        options[option] = readers[option](option, value)
    if "config" in options:
        options = _read_config(str(options.pop("config"))) | options
    # Equal hardware is one target, however it was spelled.
    return {k: v for k, v in sorted(options.items()) if v not in ((), vta.DEFAULTS.get(k))}


def _read_config(path: str) -> dict[str, OptionValue]:
    """The file's content takes its place, so that a package or a record needs no file."""
    try:
        config = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object.")
        return {name: KINDS["vta"][name](name, x) for name, x in vta.options_in(config).items()}
    except OSError as error:
        raise TargetError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, TargetError) as error:
        raise TargetError(f"{path} is not a VTA configuration: {error}") from None
