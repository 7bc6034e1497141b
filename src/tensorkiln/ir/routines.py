"""Writes a `Routine` as ordinary Python, with a `with` block for each loop and branch.

r = RoutineBuilder("count_positive")
result, count = r.output((), INT64), r.cell(0)
with r.loop(x.shape[0]) as i, r.when(x[i] > 0):
    count.set(count.value + 1)
r.store(result, (), count.value)
return r.finish()
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from tensorkiln.base.dtypes import BOOL, DType
from tensorkiln.ir import loops
from tensorkiln.ir.expr import (
    Expr,
    Operand,
    const,
    fail,
    from_index,
    loads_in,
    local,
    to_index,
)
from tensorkiln.ir.index import (
    LIMIT,
    Index,
    SymInt,
    ceil_div,
    minimum,
    product,
    symbol,
    unravel,
    variable,
)
from tensorkiln.ir.loops import Allocate, Block, If, Let, Statement, Storage
from tensorkiln.ir.tensor import Indices, Routine, Tensor

_LANES = 8
_LEAST_SHARED_STEPS = 1 << 14
"""Less work than this is over before another thread could have started on it."""


@dataclass(frozen=True)
class Cell:
    """Holds a mutable scalar, which is read where a statement uses it and not where it is named."""

    _builder: RoutineBuilder
    _tensor: Tensor

    @property
    def value(self) -> Expr:
        return self._tensor[()]

    @property
    def index(self) -> Index:
        return to_index(self.value)

    def set(self, value: Operand) -> None:
        self._builder.store(self._tensor, (), value)


class RoutineBuilder:
    """Builds a `Routine` a statement at a time.

    Buffers and named values last until the end of the block that they are made in.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._outputs: list[Tensor] = []
        self._own: set[Tensor] = set()
        self._open: list[list[Statement]] = [[]]
        self._numbers = itertools.count()

    def finish(self) -> tuple[Tensor, ...]:
        """Ends the routine, and returns its outputs in the order in which they were declared."""
        body = _closed(self._open.pop())
        terms = (term for part in loops.statements_in(body) for term in loops.terms_in(part))
        read = dict.fromkeys(load.tensor for load in loads_in(terms))
        inputs = [tensor for tensor in read if tensor not in self._own]
        return Routine(self._name, inputs, tuple(self._outputs), body).outputs

    # Memory and names.

    def output(self, shape: Sequence[Index], dtype: DType) -> Tensor:
        self._outputs.append(self._tensor(self._name, shape, dtype))
        return self._outputs[-1]

    def scratch(self, shape: Sequence[Index], dtype: DType) -> Tensor:
        """Allocates a scratch buffer, whose shape may depend only on the operands' shapes."""
        return self._allocate(self._tensor("scratch", shape, dtype), loops.SCRATCH)

    def local(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """Allocates a buffer that is small enough for registers or the stack."""
        return self._allocate(self._tensor("local", shape, dtype), loops.LOCAL)

    def cell(self, initial: Expr | Index) -> Cell:
        value = initial if isinstance(initial, Expr) else from_index(initial)
        cell = Cell(self, self._allocate(self._tensor("cell", (), value.dtype), loops.LOCAL))
        cell.set(value)
        return cell

    def let(self, value: Expr) -> Expr:
        """Captures the value as it is now, whatever is stored later."""
        name = local(self._fresh("v"), value.dtype)
        self._open[-1].append(Let(name, value))
        return name

    def index(self, value: Expr) -> Index:
        """Captures the current value of an int64 known to be a position or a count, as an index."""
        name = symbol(self._fresh("at"), 0, LIMIT)
        self._open[-1].append(Let(name, value))
        return name

    def store(self, tensor: Tensor, at: Index | Sequence[Index], value: Operand) -> None:
        if not isinstance(value, Expr):
            dtype = tensor.dtype
            value = from_index(value, dtype) if isinstance(value, SymInt) else const(value, dtype)
        indices = tuple(at) if isinstance(at, Sequence) else (at,)
        self._open[-1].append(loops.Store(tensor, indices, value))

    def fail(self, *message: str | Expr | Index) -> None:
        """Fails the run once the kernel has finished: the statements that follow still run."""
        self.let(fail(BOOL, *message))

    # Loops.

    @contextmanager
    def loop(self, extent: Index, kind: loops.LoopKind = loops.SERIAL) -> Iterator[Index]:
        var = variable(self._fresh("i"), extent)
        with self._block(lambda body: loops.For(var, extent, body, kind)):
            yield var.value

    @contextmanager
    def nest(self, shape: Sequence[Index]) -> Iterator[Indices]:
        """Loops over every position in a shape, in row-major order."""
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(extent)) for extent in shape)

    @contextmanager
    def rows(self, shape: Sequence[Index], steps: Index) -> Iterator[Indices]:
        """Loops over independent positions of about `steps` each, on threads if that pays."""
        count = product(shape)
        work = count * steps
        is_small = count == 1 or (isinstance(work, int) and work < _LEAST_SHARED_STEPS)
        with self.loop(count, loops.SERIAL if is_small else loops.PARALLEL) as row:
            yield unravel(row, tuple(shape))

    @contextmanager
    def elements(self, shape: Sequence[Index]) -> Iterator[Indices]:
        """Loops over independent positions, a vector at a time.

        The block may hold no loop and no cell.
        """
        if not shape or shape[-1] == 1:
            with self.nest(shape) as at:
                yield at
            return
        length = shape[-1]
        with self.nest((*shape[:-1], ceil_div(length, _LANES))) as outer:
            first = outer[-1] * _LANES
            with self.loop(minimum(length - first, _LANES), loops.VECTORISED) as lane:
                yield (*outer[:-1], first + lane)

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: loops.While(condition, body))

    # Branches.

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: If(condition, body))

    def otherwise(self) -> AbstractContextManager[None]:
        """Opens the else branch of the `when` block that it must directly follow."""
        branch = self._open[-1].pop()
        assert isinstance(branch, If)
        return self._block(lambda body: replace(branch, otherwise=body))

    @contextmanager
    def _block(self, enclose: Callable[[Statement], Statement]) -> Iterator[None]:
        self._open.append([])
        yield
        body = _closed(self._open.pop())
        self._open[-1].append(enclose(body))

    def _fresh(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"

    def _tensor(self, hint: str, shape: Sequence[Index], dtype: DType) -> Tensor:
        tensor = Tensor(self._fresh(hint), tuple(shape), dtype)
        self._own.add(tensor)
        return tensor

    def _allocate(self, tensor: Tensor, scope: loops.Scope) -> Tensor:
        self._open[-1].append(Allocate(tensor, Storage.whole(tensor), scope, Block(())))
        return tensor


def _closed(statements: Sequence[Statement]) -> Statement:
    """Joins statements into one, in which each allocation encloses those that follow it."""
    rest: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, Allocate):
            rest = [replace(statement, body=loops.block(rest))]
        else:
            rest.insert(0, statement)
    return loops.block(rest)
