"""Defines instructions that do the work of a small loop nest, and the matcher for `tensorise`.

An instruction is declared by its *meaning*: a tensor expression over operands just large enough for
one execution. That says both what it computes and how those operands lie, which is row-major.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.expr import Call, Expr, Load, cast, loads_in
from tensorkiln.ir.index import Index, Var, ravel, stride_of
from tensorkiln.ir.loops import LoopKind
from tensorkiln.ir.tensor import Reducer, Stage, Tensor, reduce

Strides: TypeAlias = tuple[Index | None, ...]
"""How far one step of a loop moves in each of some tensors. None stands for no fixed distance."""

_Pairs: TypeAlias = tuple[tuple[Load, Load], ...]
"""Each load of a pattern, with the one that stands for it."""

_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True, kw_only=True)
class Instruction(LoopKind, ABC):
    """Replaces a loop and the loops inside it, by serving as that loop's kind.

    One that is `within_lanes` replaces the innermost loop and a vectorised loop around it.
    """

    @abstractmethod
    def refusal(self, value: Expr, reducer: Reducer | None) -> str | None:
        """Says what the instruction does if that is not what such a stage computes."""


@dataclass(frozen=True, kw_only=True)
class DeclaredInstruction(Instruction):
    """Declares an instruction that always computes the same expression.

    A back end's subclass adds its needs and spelling.
    """

    meaning: Callable[..., Tensor]
    """Gives the result of one execution, from any sizes that vary with the hardware.

    It must have a default for each size. A reduction adds to what the result already holds.
    """

    def stage(self, *sizes: int) -> Stage:
        return _stage_of(self.meaning, sizes)

    @property
    def operand_types(self) -> tuple[DType, ...]:
        return tuple(operand.dtype for operand in self.stage().inputs)

    def refusal(self, value: Expr, reducer: Reducer | None) -> str | None:
        own = self.stage()
        if reducer is own.reducer and any(self.matches(value)):
            return None
        types = " and ".join(map(str, self.operand_types))
        combined = f", combined by {own.reducer.name}" if own.reducer else ""
        return f"computes {own.values[0]} from {types}{combined}"

    def matches(self, value: Expr) -> Iterator[tuple[Load, ...]]:
        """Yields each way in which the loads of a value can stand for the operands, in order."""
        for pairs in _unify(self.stage().values[0], value):
            if len(bound := dict(pairs)) == len(set(pairs)):  # An operand may be read twice.
                yield tuple(bound.values())

    def axes(self, *sizes: int) -> list[tuple[Strides, int]]:
        """Gives each of its loops as the strides in the result and the operands, and an extent."""
        own = self.stage(*sizes)
        elements = [
            (own.outputs[0], own.axes),
            *((x.tensor, x.operands) for x in loads_in(own.values)),
        ]
        offsets = [ravel(indices, tensor.shape) for tensor, indices in elements]
        return [(strides_of(x, offsets), x.high + 1) for x in own.axes + own.reduce_axes]


def strides_of(loop: Var, offsets: Sequence[Index]) -> Strides:
    return tuple(stride_of(offset, loop) for offset in offsets)


def sum_of_products(
    left: DType, right: DType, sums: DType, rows: int, columns: int, depth: int
) -> Tensor:
    """Builds the meaning of a dot-product or matrix instruction. Its terms are widened first."""
    a, b = Tensor("left", (rows, depth), left), Tensor("right", (columns, depth), right)

    def term(i: tuple[Index, ...], k: tuple[Index, ...]) -> Expr:
        return cast(a[i[0], k[0]], sums) * cast(b[i[1], k[0]], sums)

    return reduce("sums", (rows, columns), (depth,), term, axes="row column", reduce_axes="k")


@lru_cache(maxsize=256)
def _stage_of(meaning: Callable[..., Tensor], sizes: tuple[int, ...]) -> Stage:
    stage = meaning(*sizes).stage
    assert isinstance(stage, Stage)
    return stage


def _unify(pattern: Expr, value: Expr) -> Iterator[_Pairs]:
    if pattern.dtype is not value.dtype:
        return
    if isinstance(pattern, Load) and isinstance(value, Load):
        yield ((pattern, value),)
    elif isinstance(pattern, Call) and isinstance(value, Call) and pattern.op == value.op:
        yield from _unify_all(pattern.operands, value.operands)
        if value.op in _COMMUTATIVE:
            yield from _unify_all(pattern.operands, value.operands[::-1])
    elif pattern is value:
        yield ()


def _unify_all(patterns: Sequence[Expr], values: Sequence[Expr]) -> Iterator[_Pairs]:
    if not patterns:
        yield ()
        return
    for first in _unify(patterns[0], values[0]):
        yield from (first + rest for rest in _unify_all(patterns[1:], values[1:]))
