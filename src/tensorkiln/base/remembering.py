"""Remembers, between processes, what this installation has answered to a question."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensorkiln.base import notices
from tensorkiln.base.fingerprint import installation_fingerprint, is_running_what_is_installed
from tensorkiln.base.note_cache import NoteCache

_Answer = TypeVar("_Answer")


def remembered(
    question: str | None,
    ask: Callable[[], _Answer],
    is_valid: Callable[[_Answer], bool] = lambda _: True,
) -> _Answer:
    """Returns what `ask` returned before, with the same warnings, or else calls it now.

    Args:
        question: Names all that the answer depends on. With None, nothing is remembered.
        ask: Returns plain JSON data: lists, and no tuples. What it raises is not remembered.
        is_valid: Says whether an earlier answer still serves.
    """
    notes = NoteCache()
    if question is None or not notes.limit_bytes:
        return ask()
    key = f"{installation_fingerprint()} {question}"
    if note := notes.get(key):
        answer, messages = json.loads(note)
        if is_valid(answer):
            for message in messages:
                notices.warn(message)
            return cast(_Answer, answer)
    with notices.recorded() as messages:
        fresh = ask()
    if is_running_what_is_installed():
        notes.put(key, json.dumps([fresh, messages]).encode())
    return fresh


def question_of(*parts: object) -> str | None:
    """Spells the parts as one text. It returns None if one is None, and so cannot be named."""
    return None if any(part is None for part in parts) else json.dumps(parts, default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, frozenset):
        return sorted(value)
    if hasattr(value, "__dataclass_fields__"):
        return vars(value)
    return [value.dtype.name, value.shape, value.tobytes().hex()]
