"""Defines what a name in a model can stand for: a tensor, a sequence, or an empty optional.

Only tensors reach the graph. An optional that holds something is just that thing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import Index


@dataclass(frozen=True, eq=False)
class Packed:
    """Holds tensors of one rank whose number need not be known until run time."""

    data: Value
    """Their elements, one tensor after another in row-major order. It may have any shape."""
    count: Index
    shape: tuple[Index | None, ...]
    """The dimensions that they are known to share."""
    extents: Value | None = None
    """The shape of each, as int64 rows. It is there at least if `shape` leaves something open."""


class Unread:
    """Stands for what a sequence held before an iteration of a loop that only appends to it."""


class SequenceIsReadError(Exception):
    """Signals that the loop does more than append, so it has to carry the whole sequence."""

    def __init__(self, start: Unread) -> None:
        self.start = start


@dataclass(frozen=True, eq=False)
class TensorSequence:
    dtype: DType
    listed: tuple[Value, ...] = ()
    start: Packed | Unread | None = None
    """The tensors before the listed ones."""


@dataclass(frozen=True)
class Absent:
    dtype: DType


@dataclass(frozen=True, eq=False)
class OpenRank:
    """Stands for a tensor whose rank a run decides, or the shape of such a tensor."""

    choice: Value
    """An int64 scalar: the position of the candidate that is the tensor. The others are zeros."""
    candidates: tuple[Value, ...]

    @property
    def dtype(self) -> DType:
        return self.candidates[0].dtype


Item: TypeAlias = Value | OpenRank | TensorSequence | Absent


def map_packed(packed: Packed, change: Callable[[Value], Value]) -> Packed:
    extents = packed.extents and change(packed.extents)
    return replace(packed, data=change(packed.data), extents=extents)


def map_tensors(item: Item, change: Callable[[Value], Value]) -> Item:
    if isinstance(item, Value):
        return change(item)
    if isinstance(item, Absent):
        return item
    if isinstance(item, OpenRank):
        return OpenRank(change(item.choice), tuple(map(change, item.candidates)))
    start = map_packed(item.start, change) if isinstance(item.start, Packed) else item.start
    return TensorSequence(item.dtype, tuple(map(change, item.listed)), start)


def describe(item: Item) -> str:
    if isinstance(item, Value):
        return f"a {item.dtype} tensor of rank {item.rank}"
    if isinstance(item, OpenRank):
        return f"a {item.dtype} tensor whose rank depends on data"
    return "an empty optional" if isinstance(item, Absent) else f"a sequence of {item.dtype}"
