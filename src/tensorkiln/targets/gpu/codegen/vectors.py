"""Prints stores, with the widest loads and stores that are sure to be aligned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorkiln.base.dtypes import BOOL
from tensorkiln.ir.expr import Call, Expr, Guard, Load, NonNegative, nonnegative
from tensorkiln.ir.index import Index, Var, stride_of, variable
from tensorkiln.ir.loops import Store
from tensorkiln.ir.node import Rewriter, Term, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.targets.gpu.codegen import arithmetic
from tensorkiln.targets.gpu.codegen.arithmetic import memory_type, value_type
from tensorkiln.targets.gpu.codegen.dialects import VECTOR_BYTES
from tensorkiln.targets.gpu.codegen.terms import GpuTerms

_ONE_LANE = variable("#lane", 1)
_LEAST_COPY_BYTES = 4


class Stores:
    def __init__(self, terms: GpuTerms) -> None:
        self._terms = terms
        self.private: set[Tensor] = set()
        self.constant: set[Tensor] = set()
        """Those in the device's memory that the launch does not write."""
        self.staged: set[Tensor] = set()
        """Those that a copy from a constant one need not wait for."""

    def scalar(self, store: Store) -> None:
        if store.tensor in self.staged:
            self._vector(store, _ONE_LANE, 1)
        else:
            self._element(store)

    def vector(self, store: Store, lane: Var, count: int) -> None:
        """Prints a store for each of so many lanes."""
        value = Rewriter(lambda term: _alike_in_lanes(term, lane, count))(store.value)
        self._vector(replace(store, value=value), lane, count)

    def _element(self, store: Store) -> None:
        t, dtype, value, op = self._terms, store.tensor.dtype, store.value, store.combine
        element = t.element(store.tensor, store.indices[0])
        if op is None:
            text = t(value)
        elif op == "add" and dtype.is_float and isinstance(value, Call) and value.op == "mul":
            text = arithmetic.operation("fma", dtype, *map(t, value.operands), element)
        else:
            text = arithmetic.operation(op, dtype, t(value), t.named(value_type(dtype), element))
        t.line(f"{element} = {text};")

    def _vector(self, store: Store, lane: Var, count: int) -> None:
        t, value, (offset,) = self._terms, store.value, store.indices
        if isinstance(value, Guard) and lane not in value.operands[0].variables:
            condition, *sides = value.operands
            for head, side in zip((f"if ({t(condition)})", "else"), sides, strict=True):
                with t.braces(head):
                    self._vector(replace(store, value=side), lane, count)
            return
        written = [] if store.combine else self._pieces(store.tensor, offset, lane, count)
        if self._copy(store, written, lane, count):
            return
        for load in _always_read(value) if count > 1 else ():
            for first, lanes in self._pieces(load.tensor, load.operands[0], lane, count):
                type = f"{memory_type(load.dtype)}, {len(lanes)}"
                address = f"&{t.element(load.tensor, first)}"
                vector = t.named(f"TK_VECTOR({type})", f"TK_LOAD({type}, {address})")
                for position, number in enumerate(lanes):
                    element = f"TK_LANE({vector}, {position}, {position:x})"
                    t.bind(substitute(load, {lane: number}), element)
        if count > 1 and written:
            for first, lanes in written:
                values = ", ".join(t(substitute(value, {lane: number})) for number in lanes)
                type = f"{memory_type(store.tensor.dtype)}, {len(lanes)}"
                t.line(f"TK_STORE({type}, &{t.element(store.tensor, first)}, ({values}));")
            return
        for place in ({lane: number} for number in range(count)):
            indices = (substitute(offset, place),)
            self._element(replace(store, indices=indices, value=substitute(value, place)))

    def _copy(
        self, store: Store, written: list[tuple[Index, range]], lane: Var, count: int
    ) -> bool:
        """Prints a store as copies that go on in the background, if it can be."""
        t, load = self._terms, store.value
        if store.tensor not in self.staged or not isinstance(load, Load) or not written:
            return False
        read = self._pieces(load.tensor, load.operands[0], lane, count)
        size = len(written[0][1]) * load.dtype.size
        if load.tensor not in self.constant or not read or size < _LEAST_COPY_BYTES:
            return False
        for (to, _), (source, _) in zip(written, read, strict=True):
            ends = f"&{t.element(store.tensor, to)}, &{t.element(load.tensor, source)}"
            t.line(f"tk_copy<{size}>({ends});")
        return True

    def _pieces(
        self, tensor: Tensor, offset: Index, lane: Var, count: int
    ) -> list[tuple[Index, range]]:
        """Lists the start and the lanes of each aligned vector along `lane`. There may be none.

        A buffer starts on a vector's boundary if its size is whole vectors.
        """
        if count == 1:
            return [(offset, range(1))]
        dtype, first = tensor.dtype, offset - lane
        width = min(count, VECTOR_BYTES // dtype.size)
        if (
            dtype is BOOL
            or dtype.size > 4
            or tensor in self.private
            or stride_of(offset, lane) != 1
        ):
            return []
        if first % width != 0 or tensor.shape[0] % width != 0:
            return []
        return [(first + start, range(start, start + width)) for start in range(0, count, width)]


def _alike_in_lanes(term: Any, lane: Var, count: int) -> Any:
    """Drops the lane from a test that whole vectors pass or fail together."""
    if isinstance(term, NonNegative) and lane in term.variables:
        whole = term.operands[0] // count
        return term if lane in variables_of(whole) else nonnegative(whole)
    return term


def _always_read(value: Expr) -> Iterator[Load]:
    seen, waiting = set[Term](), [value]
    while waiting:
        term = waiting.pop()
        if isinstance(term, Term) and term.reads and term not in seen:
            seen.add(term)
            waiting += term.operands[:1] if isinstance(term, Guard) else term.operands
            if isinstance(term, Load):
                yield term
