"""Defines the loop IR, which kernels and the host program are lowered to and back ends emit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeAlias

from tensorkiln.base.dtypes import INT64
from tensorkiln.ir.expr import FALSE, TRUE, Expr, Local
from tensorkiln.ir.index import Index, Shape, Symbol, Var, total
from tensorkiln.ir.layout import Layout, Pitches
from tensorkiln.ir.node import Term
from tensorkiln.ir.tensor import Indices, Tensor


@dataclass(frozen=True)
class LoopKind:
    """Says how a loop's iterations run. A kind of target may offer more of these."""

    name: str
    concurrent: bool = False
    """Iterations may overlap, so they must write different elements."""
    bounded: bool = False
    """The extent needs a small constant bound."""
    innermost: bool = False
    """Nothing may be nested inside it, but for a loop that is `within_lanes`."""
    within_lanes: bool = False
    """It is the innermost loop, and one instruction with the vectorised loop around it."""
    isolated: bool = False
    """Iterations share nothing, so it is at the top level, and holds all that its stage does."""
    cooperative: bool = False
    """Iterations are threads that share data between such loops, so a stage has only one."""
    holds_threads: bool = False
    """Each iteration is several threads, so the stages in it may have cooperative loops too."""
    sequential: bool = False
    """It is a plain loop, whose iterations take effect in order however many there are."""

    @property
    def holds_nothing(self) -> bool:
        return self.innermost or self.within_lanes


SERIAL = LoopKind("serial", sequential=True)
PARALLEL = LoopKind("parallel", concurrent=True)
UNROLLED = LoopKind("unrolled", bounded=True)
VECTORISED = LoopKind("vectorised", bounded=True, innermost=True)


@dataclass(frozen=True)
class Scope:
    """Names a kind of memory. A kind of target may offer more of these."""

    name: str
    max_bytes: int | None = None
    """If set, a buffer needs a constant size within it."""
    is_by_thread: bool = False
    """Each of the threads that work on a buffer together keeps its own part of it."""


SCRATCH = Scope("scratch")
"""The kernel's workspace. Inside a parallel loop, each thread has its own."""
LOCAL = Scope("local", max_bytes=16384)
"""Registers, where every access is unrolled or vectorised, and otherwise the stack."""


@dataclass(frozen=True)
class Storage:
    """Describes the box of a tensor that a buffer holds, and how it is laid out there."""

    origin: Indices
    shape: Shape
    layout: Layout
    padding: tuple[tuple[int, int], ...] = ()
    """Pairs of a dimension in memory, and the elements to add to its stride."""
    pitches: Pitches = ()

    @classmethod
    def whole(cls, tensor: Tensor, layout: Layout | None = None, pitches: Pitches = ()) -> Storage:
        layout = layout or Layout.plain(tensor.rank)
        return cls((0,) * tensor.rank, tensor.shape, layout, pitches=pitches)

    @cached_property
    def _strides(self) -> Shape:
        """Returns the size in elements, and then the stride of each dimension in memory."""
        pitches, padding = dict(self.pitches), dict(self.padding)
        extents = self.layout.shape([pitches.get(*each) for each in enumerate(self.shape)])
        strides: list[Index] = [1]
        for position in reversed(range(len(extents))):
            strides[-1] += padding.get(position, 0)
            strides.append(strides[-1] * extents[position])
        return tuple(reversed(strides))

    @property
    def strides(self) -> Shape:
        """Gives the stride of each dimension in memory, in elements."""
        return self._strides[1:]

    @property
    def size(self) -> Index:
        """Counts the elements that may be read. What follows the last row of a part may not."""
        if not self.pitches:
            return self._strides[0]
        return self.offset([o + n - 1 for o, n in zip(self.origin, self.shape, strict=True)]) + 1

    def offset(self, indices: Sequence[Index]) -> Index:
        digits = self.layout.indices([i - o for i, o in zip(indices, self.origin, strict=True)])
        return total(d * stride for d, stride in zip(digits, self.strides, strict=True))


@dataclass(frozen=True)
class Block:
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class For:
    var: Var
    extent: Index
    body: Statement
    kind: LoopKind = SERIAL


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Statement


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Statement
    otherwise: Statement = Block(())


@dataclass(frozen=True)
class Let:
    """Evaluates `value` once, for the rest of the enclosing block."""

    name: Local | Symbol
    value: Expr


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    indices: Indices
    value: Expr
    combine: str | None = None
    """A scalar operation that merges the value into the element, in any order."""
    own_lanes: int = 0
    """The lanes that its vectorised loop may write, if those past the loop's end are padding."""


@dataclass(frozen=True)
class Allocate:
    tensor: Tensor
    storage: Storage
    scope: Scope
    body: Statement


@dataclass(frozen=True)
class Prefetch:
    """Hints that memory `distance` bytes past an element, valid or not, will soon be read."""

    tensor: Tensor
    indices: Indices
    distance: Index
    level: int
    """The cache to bring it to: 1 or 2."""


@dataclass(frozen=True)
class Map:
    """Treats the memory at an int64 address as `tensor`, for the rest of the enclosing block."""

    tensor: Tensor
    address: Expr


@dataclass(frozen=True)
class Invoke:
    """Calls a C function whose arguments and result are each a pointer or an int64."""

    function: str
    arguments: tuple[Expr, ...]
    result: Local | None = None


@dataclass(frozen=True)
class Return:
    status: Expr


Statement: TypeAlias = (
    Block | For | While | If | Let | Store | Allocate | Prefetch | Map | Invoke | Return
)


class Address(Expr):
    """Gives the address of a tensor's buffer, as an int64."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def _setup(self, *fields: Any) -> None:
        (self.tensor,) = fields
        self.dtype = INT64

    def __repr__(self) -> str:
        return f"&{self.tensor.name}"


def address_of(tensor: Tensor) -> Expr:
    return Address.intern((), tensor)


@dataclass(frozen=True)
class Function:
    """Describes a C function of one pointer for each buffer, and then one int64 for each symbol."""

    name: str
    buffers: tuple[tuple[Tensor, Storage], ...]
    symbols: tuple[Symbol, ...]
    body: Statement


def block(statements: Iterable[Statement]) -> Statement:
    body = tuple(s for s in statements if not (isinstance(s, Block) and not s.body))
    return body[0] if len(body) == 1 and not isinstance(body[0], Let | Map) else Block(body)


def branch(condition: Expr, body: Statement, otherwise: Statement | None = None) -> Statement:
    otherwise = otherwise or Block(())
    if condition is TRUE or condition is FALSE:
        return body if condition is TRUE else otherwise
    return If(condition, body, otherwise)


def children(statement: Statement) -> tuple[Statement, ...]:
    match statement:
        case Block():
            return statement.body
        case If():
            return statement.body, statement.otherwise
        case For() | While() | Allocate():
            return (statement.body,)
    return ()


def map_children(statement: Statement, change: Callable[[Statement], Statement]) -> Statement:
    match statement:
        case Block():
            return Block(tuple(map(change, statement.body)))
        case If():
            return If(statement.condition, change(statement.body), change(statement.otherwise))
        case For() | While() | Allocate():
            return replace(statement, body=change(statement.body))
    return statement


def statements_in(statement: Statement) -> Iterator[Statement]:
    """Yields the statement and everything nested in it, in program order."""
    yield statement
    for child in children(statement):
        yield from statements_in(child)


def terms_in(statement: Statement) -> tuple[Any, ...]:
    """Returns the expressions and indices that the statement itself evaluates."""
    match statement:
        case Store():
            return (*statement.indices, statement.value)
        case For():
            return (statement.extent,)
        case If() | While():
            return (statement.condition,)
        case Let():
            return (statement.value,)
        case Allocate():
            return (*statement.storage.origin, *statement.storage.shape)
        case Prefetch():
            return (*statement.indices, statement.distance)
        case Map():
            return (statement.address,)
        case Invoke():
            return statement.arguments
        case Return():
            return (statement.status,)
    return ()


def map_terms(statement: Statement, change: Callable[[Any], Any]) -> Statement:
    """Applies `change` to every expression and index that is evaluated, and drops dead branches."""

    def visit(part: Any) -> Any:
        if isinstance(part, Term):
            return change(part)
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if isinstance(part, If):
            return branch(change(part.condition), visit(part.body), visit(part.otherwise))
        if isinstance(part, Statement | Storage):
            names = [f.name for f in fields(part) if f.name not in ("var", "name", "result")]
            return replace(part, **{name: visit(getattr(part, name)) for name in names})
        return part

    changed: Statement = visit(statement)
    return changed
