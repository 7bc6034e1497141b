"""Gives the warnings of a compile, and records them so that its cached result gives them too.

`warnings.catch_warnings` would not do. It changes every thread's filters, and records theirs.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_records: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())


def warn(message: str) -> None:
    for record in _records.get():
        record.append(message)
    warnings.warn(message, stacklevel=2)


@contextmanager
def recorded() -> Iterator[list[str]]:
    """Gives a list that gains each message of this thread, even one that a filter hides."""
    record: list[str] = []
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)
