"""Holds the checks of ranks, axes and attribute values that many converters share."""

from __future__ import annotations

from collections.abc import Iterable, Sized

from tensorkiln.base.errors import ModelError
from tensorkiln.base.text import quote_all
from tensorkiln.graph.ir import Value


def axis_of(axis: int, rank: int) -> int:
    """Returns the axis, counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Returns the axes in their given order, counted from the front. None may repeat."""
    counted = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(counted)) < len(counted):
        raise ModelError(f"axes {list(counted)} name an axis twice")
    return counted


def expect_rank(x: Value, what: str, rank: int, *, or_more: bool = False) -> None:
    if x.rank < rank or (x.rank > rank and not or_more):
        wanted = f"{rank} or more" if or_more else rank
        raise ModelError(f"{what} must have rank {wanted}, but has shape {list(x.shape)}")


def expect_length(items: Sized, what: str, length: int) -> None:
    if len(items) != length:
        raise ModelError(f"{what} must have length {length}, but has length {len(items)}")


def expect_one_of(value: str | int, what: str, *choices: str | int) -> None:
    if value not in choices:
        raise ModelError(f"{what} must be one of {quote_all(choices)}, but is {value!r}")


def expect_at_least(least: int, what: str, *values: int) -> None:
    if min(values, default=least) < least:
        raise ModelError(f"{what} must be at least {least}, not {min(values)}")
