"""Reads the value of `--input-shapes`."""

import json
import re
from typing import Any, TypeAlias

from tensorkiln.base.errors import InputError

Shapes: TypeAlias = dict[str, tuple[int | None, ...]]

# A name is any text, and ends at the first bracketed list that a separator or the end follows.
_ENTRY = re.compile(r"(.+?): ?\[([^\[\]]*)\](?:\s*,\s*|\s+|\Z)", re.DOTALL)
_SIZE = re.compile(r"[0-9]{1,18}")
_OPEN = ("-1", "None", "null", "?")


def parse_shapes(text: str) -> Shapes:
    """Reads `a:[1,3] b:[]`, or a JSON object for the few names which that form cannot spell."""
    shapes: Shapes = {}
    for name, sizes in _json_entries(text) or _entries(text.strip()):
        if name in shapes:
            raise InputError(f"--input-shapes gives {name!r} twice.")
        if not all(_SIZE.fullmatch(size) or size in _OPEN for size in sizes):
            raise InputError(
                f"--input-shapes gives {name!r} the shape [{','.join(sizes)}], "
                "but each size must be a whole number, 0 or more, or -1 to stay open."
            )
        shapes[name] = tuple(None if size in _OPEN else int(size) for size in sizes)
    return shapes


def _entries(text: str) -> list[tuple[str, list[str]]]:
    entries: list[tuple[str, list[str]]] = []
    while text or not entries:
        entry = _ENTRY.match(text)
        if entry is None:
            raise InputError(
                f'Cannot read {text!r} in --input-shapes. Write it as "image:[1,3,224,224] k:[1]".'
            )
        sizes = entry[2].split(",") if entry[2].strip() else []
        entries.append((entry[1], [size.strip() for size in sizes]))
        text = text[entry.end() :]
    return entries


def _json_entries(text: str) -> list[tuple[str, list[str]]]:
    try:
        pairs: Any = json.loads(text, object_pairs_hook=tuple)
    except ValueError:
        return []
    if not isinstance(pairs, tuple) or not all(isinstance(sizes, list) for _, sizes in pairs):
        return []
    return [(name, [json.dumps(size) for size in sizes]) for name, sizes in pairs]
