"""Lets the compiler recurse more deeply than Python does by default."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.base.forking import ForkSafeLock

_RECURSION_LIMIT = 8000
"""Expressions are walked recursively. Fusion caps their depth, but above Python's default."""
_recursing = ForkSafeLock()


@contextmanager
def deep_recursion() -> Iterator[None]:
    with _recursing:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
