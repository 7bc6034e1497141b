"""Does rough arithmetic on extents, for decisions and estimates."""

from __future__ import annotations

from tensorkiln.ir.index import Index
from tensorkiln.ir.node import substitute, variables_of

_MANY = 64


def typical(extent: Index) -> int:
    """Returns the extent that a kernel's general version is planned for, with each symbol at many.

    Small sizes have versions of their own. Decisions may rest on it, but never correctness.
    """
    guessed = substitute(extent, dict.fromkeys(variables_of(extent), _MANY))
    assert isinstance(guessed, int)
    return max(guessed, 1)


def fewest(extent: Index) -> int:
    """Returns an extent with each symbol at 1, as an open batch usually is."""
    return typical(substitute(extent, dict.fromkeys(variables_of(extent), 1)))


def parts(whole: int, size: int) -> int:
    return -(-whole // size)
