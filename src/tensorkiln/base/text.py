"""Formats pieces of the messages that users read."""

from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append that suggests the closest choices, or "" if none is close."""
    import difflib  # Only an error needs it, and every start would pay.

    close = difflib.get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def format_shape(shape: Iterable[int | str | None]) -> str:
    """Formats a shape, and quotes any name from the model that could break the line."""
    extents = (text if text.isprintable() else repr(text) for text in map(str, shape))
    return f"[{', '.join(extents)}]"


def quote_all(names: Iterable[object]) -> str:
    return list_some(map(repr, names))


def list_some(items: Iterable[str], most: int = 12) -> str:
    """Joins the items, or the first few with a count of the rest, so that a message stays short."""
    listed = list(items)
    if len(listed) <= most:
        return ", ".join(listed)
    return f"{', '.join(listed[: most // 2])} and {len(listed) - most // 2} more"
