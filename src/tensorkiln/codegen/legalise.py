"""Brings a function down to what a back end emits: flat buffers, and simple scalar operations."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.codegen.narrow_types import narrow_cast, narrow_constant
from tensorkiln.codegen.vector_math import FLOAT32_FUNCTIONS
from tensorkiln.ir.expr import Call, Const, Load, call
from tensorkiln.ir.loops import (
    Address,
    Allocate,
    Block,
    For,
    Function,
    If,
    Map,
    Prefetch,
    Statement,
    Storage,
    Store,
    While,
    address_of,
    map_terms,
)
from tensorkiln.ir.node import Rewriter
from tensorkiln.ir.tensor import Indices, Tensor


def legalise(function: Function, native: Collection[DType | str] = ()) -> Function:
    """Rewrites a function so that every tensor has one axis and is stored whole.

    Narrow types are then only loaded, stored, selected and bitcast, but for those in `native`,
    which the back end can also cast to and from float32. Names there are float32 functions that
    it has its own code for.
    """
    scope = _Scope({}, native)
    buffers = []
    for tensor, storage in function.buffers:
        scope = scope.holding(tensor, storage)
        buffers.append(scope.flat(tensor))
    return replace(function, buffers=tuple(buffers), body=scope.statement(function.body))


def _expand(term: Call, native: Collection[DType | str]) -> Any:
    if term.dtype is FLOAT32 and term.op in native:
        return term
    if term.op == "cast" and (term.dtype.is_narrow or term.operands[0].dtype.is_narrow):
        return narrow_cast(term.operands[0], term.dtype, native)
    if term.dtype is FLOAT32 and term.op in FLOAT32_FUNCTIONS:
        return FLOAT32_FUNCTIONS[term.op](*term.operands)
    if term.op == "decay":
        return call("exp", *term.operands)
    if term.op == "sigmoid":
        return 1 / (1 + call("exp", -term.operands[0]))
    return term


class _Scope:
    """Holds the buffers in scope. One tensor may be stored differently in different branches."""

    def __init__(
        self, buffers: dict[Tensor, tuple[Tensor, Storage]], native: Collection[DType | str]
    ) -> None:
        self._buffers, self._native = buffers, native
        self._rewrite = Rewriter(self._rule)

    def holding(self, tensor: Tensor, storage: Storage) -> _Scope:
        flat = Tensor(tensor.name, (storage.size,), tensor.dtype)
        return _Scope({**self._buffers, tensor: (flat, storage)}, self._native)

    def flat(self, tensor: Tensor) -> tuple[Tensor, Storage]:
        flat = self._buffers[tensor][0]
        return flat, Storage.whole(flat)

    def _element(self, tensor: Tensor, indices: Indices) -> tuple[Tensor, Indices]:
        flat, storage = self._buffers[tensor]
        return flat, (storage.offset(indices),)

    def _rule(self, term: Any) -> Any:
        if isinstance(term, Load):
            flat, offset = self._element(term.tensor, term.operands)
            return flat[offset]
        if isinstance(term, Address):
            return address_of(self._buffers[term.tensor][0])
        if isinstance(term, Const) and term.dtype.is_narrow:
            return narrow_constant(term)
        return _expand(term, self._native) if isinstance(term, Call) else term

    def statement(self, statement: Statement) -> Statement:
        rewrite = self._rewrite
        match statement:
            case Block(body):
                return Block(tuple(map(self.statement, body)))
            case For():
                body = self.statement(statement.body)
                return replace(statement, extent=rewrite(statement.extent), body=body)
            case If(condition, body, otherwise):
                return If(rewrite(condition), self.statement(body), self.statement(otherwise))
            case While(condition, body):
                return While(rewrite(condition), self.statement(body))
            case Allocate(tensor, storage, scope, body):
                inner = self.holding(tensor, storage)
                return Allocate(*inner.flat(tensor), scope, inner.statement(body))
            case Map(tensor, address):
                self._buffers.update(self.holding(tensor, Storage.whole(tensor))._buffers)
                return Map(self._buffers[tensor][0], rewrite(address))
            case Store(tensor, indices, value, combine, own_lanes):
                flat, offset = self._element(tensor, tuple(map(rewrite, indices)))
                return Store(flat, offset, rewrite(value), combine, own_lanes)
            case Prefetch(tensor, indices, distance, level):
                return Prefetch(*self._element(tensor, indices), distance, level)
        return map_terms(statement, rewrite)
