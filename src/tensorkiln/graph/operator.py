"""Defines what the graph knows about an operator. The operators are in `tensorkiln.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, TypeAlias

from tensorkiln.base.declarations import declared, table
from tensorkiln.base.dtypes import Array
from tensorkiln.ir.index import Index
from tensorkiln.ir.tensor import Tensor


class Kind(Enum):
    """Says how an operator may fuse with its neighbours."""

    ELEMENTWISE = auto()
    """Reads each operand at the result's own position, with broadcasting."""
    VIEW = auto()
    """Only addressing, or no operand at all: free to repeat in every kernel that reads it."""
    INJECTIVE = auto()
    """Any other operator without a reduction."""
    REDUCTION = auto()
    """Has reductions that read each element about once. Several can share a kernel."""
    ANCHOR = auto()
    """Reuses its operands enough to need a schedule of its own. A kernel has one, or a `Chain`."""
    OPAQUE = auto()
    """Has a `Routine` among its stages. It is never fused, and folded only if it is short."""
    HOST = auto()
    """Part of the host program, and no kernel."""


@dataclass(frozen=True)
class Requirement:
    """States a condition on sizes, which is checked now if possible, and otherwise at run time."""

    margins: tuple[Index, ...]
    """It holds if none of these is negative."""
    message: tuple[str | Index, ...]
    """What is wrong otherwise: text, and the sizes to quote."""


def equal(a: Index, b: Index, *message: str | Index) -> Requirement:
    return Requirement((a - b, b - a), message)


def at_least(a: Index, b: Index, *message: str | Index) -> Requirement:
    return Requirement((a - b,), message)


Compute: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
Requirements: TypeAlias = Callable[..., Iterable[Requirement]]


@dataclass(frozen=True, eq=False)
class Operator:
    """Defines a graph operator: what it computes, what it requires and how it may fuse."""

    name: str
    kind: Kind
    compute: Compute
    """Operands as positional tensors and attributes as keywords, to the tensor expressions of the
    results. The results' types follow from it. Attributes are numbers, text, None, element types,
    indices, and tuples of those."""
    requirements: Requirements | None = None
    """From the same arguments, what `compute` takes for granted about their sizes."""
    view: Callable[..., Array] | None = None
    """From arrays and the attributes, the result without a copy. Folding prefers it."""
    commutative: bool = False
    folds: bool = True
    """Whether a node of it becomes a constant when its operands are."""
    in_place: Compute | None = None
    """For an update, `compute` for a result whose memory already holds the first operand. It must
    not read that operand."""

    def __repr__(self) -> str:
        return self.name


def operator(
    kind: Kind, *, name: str | None = None, **fields: Any
) -> Callable[[Compute], Operator]:
    """Makes a function an `Operator` with these fields, under its own name unless given another."""
    return lambda compute: Operator(name or compute.__name__, kind, compute, **fields)


@cache
def operators() -> Mapping[str, Operator]:
    """Returns every graph operator by its name."""
    return table(declared(Operator, "tensorkiln.ops"), lambda each: each.name)
