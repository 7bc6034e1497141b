"""Reads and writes the spellings of a target: TVM's string form, and JSON."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar, TypeAlias

from tensorkiln.base.errors import TargetError
from tensorkiln.base.plugins import Plugins
from tensorkiln.base.text import did_you_mean

OptionValue: TypeAlias = str | int | tuple[str, ...]
OptionReaders: TypeAlias = Mapping[str, Callable[[str, object], OptionValue]]
"""For each option, the function that checks and converts its value."""

MAX_CORES = 1024
FAST_TOLERANCE = 2e-3
"""The error that `-precision=fast` is allowed, over the largest expected magnitude."""
HOST_KIND = "llvm"
"""The kind of every host. A target of any other kind has a device as well."""

KINDS = Plugins(
    "tensorkiln.targets",
    {
        HOST_KIND: "tensorkiln.targets.cpu.kind:LLVM",
        "opencl": "tensorkiln.targets.gpu.kind:OPENCL",
        "cuda": "tensorkiln.targets.gpu.kind:CUDA",
        "vta": "tensorkiln.targets.vta.kind:VTA",
    },
    TargetError,
)


def read_name(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise TargetError(f"The target option -{option} takes a name, not {value!r}.")
    return value


def read_count(least: int, most: int, option: str, value: object) -> int:
    count = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value
    if type(count) is not int or not least <= count <= most:
        raise TargetError(
            f"The target option -{option} takes a whole number from {least} to {most}, "
            f"not {value!r}."
        )
    return count


def read_switch(option: str, value: object) -> int:
    if str(value).lower() not in ("0", "1", "false", "true"):
        raise TargetError(f"The target option -{option} takes 0 or 1, not {value!r}.")
    return int(str(value).lower() in ("1", "true"))


def read_choice(choices: Sequence[str], option: str, value: object) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TargetError(
            f"The target option -{option} takes {' or '.join(choices)}, not {value!r}."
        )
    return value


def read_names(option: str, value: object) -> tuple[str, ...]:
    entries = [entry.strip() for entry in value.split(",")] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str) and entry for entry in entries
    ):
        raise TargetError(f"The target option -{option} takes a list of names, not {value!r}.")
    return tuple(entries)


CPU_OPTIONS: OptionReaders = {
    "device": read_name,
    "mattr": read_names,
    "mcpu": read_name,
    "mtriple": read_name,
    "num-cores": partial(read_count, 1, MAX_CORES),
    "precision": partial(read_choice, ("full", "fast")),
    "winograd": read_switch,
}


class TargetSyntax:
    """Says how the targets of a `TargetKind` are spelled."""

    options: ClassVar[OptionReaders] = CPU_OPTIONS
    """A kind without `-mcpu` has the baseline CPU as its host, so that a package loads on any."""

    def canonical(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the one spelling of what these options mean, or raises `TargetError`."""
        return options


class HostSyntax(TargetSyntax):
    """Spells the host's targets, so that reading one does not import the compiler."""

    options: ClassVar[OptionReaders] = {**CPU_OPTIONS, "libs": read_names}


def syntax_of(kind: str) -> TargetSyntax:
    return HostSyntax() if kind == HOST_KIND else kind_named(kind)


@cache
def kind_named(name: str) -> TargetSyntax:
    kind = KINDS.load(name)
    if kind is None:
        raise TargetError(
            f"The target kind {name!r} is not offered. The kinds are: {', '.join(KINDS.names())}."
        )
    if not isinstance(kind, TargetSyntax):
        raise TargetError(f"The entry point of the target kind {name!r} is not a TargetKind.")
    return kind


def has_device(fields: Mapping[str, Any]) -> bool:
    """Tells whether the target with this JSON form has a device beside its host."""
    return fields.get("kind") not in (None, HOST_KIND)


def parse_target(description: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the kind of a target, and its options sorted by name."""
    if isinstance(description, str) and not description.lstrip().startswith("{"):
        kind, *words = _split_words(description)
        return kind, _read_options(kind, _pair_words(words))

    fields = dict(_load_json(description) if isinstance(description, str) else description)
    if not isinstance(fields.get("kind"), str):
        raise TargetError('A target in JSON needs a kind, as in {"kind": "llvm"}.')
    kind = fields.pop("kind")
    return kind, _read_options(kind, fields.items())


def format_target(fields: Mapping[str, Any]) -> str:
    """Returns the canonical string for a target's JSON form."""
    words = [fields["kind"]]
    for option, value in sorted(fields.items()):
        if option != "kind":
            text = ",".join(value) if isinstance(value, list | tuple) else str(value)
            words.append(f"-{option}={shlex.quote(text)}")
    return " ".join(words)


def _load_json(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text, object_pairs_hook=without_repeats))
    except (ValueError, RecursionError) as error:
        raise TargetError(f"The target is not valid JSON: {error}.") from None


def without_repeats(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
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
    syntax = syntax_of(kind)
    readers = syntax.options
    options = {}
    for option, value in without_repeats(pairs).items():
        if option not in readers:
            raise TargetError(
                f"The target {kind} has no option {option!r}.{did_you_mean(str(option), readers)} "
                f"Its options are: {', '.join(f'-{known}' for known in sorted(readers))}."
            )
        options[option] = readers[option](option, value)
    return {k: v for k, v in sorted(syntax.canonical(options).items()) if v != ()}
