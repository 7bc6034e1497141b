"""Rough arithmetic on extents, for decisions and estimates."""

from __future__ import annotations

from tensorkiln.ir.index import Index
from tensorkiln.ir.node import substitute, variables_of

_TYPICAL_SIZE = 64


def typical(extent: Index) -> int:
    """The extent, with a guess for each symbol. Decisions may rest on it, but never correctness."""
    guessed = substitute(extent, dict.fromkeys(variables_of(extent), _TYPICAL_SIZE))
    assert isinstance(guessed, int)
    return max(guessed, 1)


def parts(whole: int, size: int) -> int:
    return -(-whole // size)
