"""Defines operators that write at positions that are themselves data.

Updates take effect in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import BOOL, INT64
from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import (
    Kind,
    Operator,
    Requirement,
    Requirements,
    at_least,
    equal,
    operator,
)
from tensorkiln.ir.expr import Expr, call, cast, fail, guard, in_range, select, to_index
from tensorkiln.ir.index import Index, maximum, replaced
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Indices, Tensor, compute


def same_shape(what: str, have: Sequence[Index], want: Sequence[Index]) -> Iterator[Requirement]:
    if len(have) != len(want):
        raise ModelError(f"{what} must have shape {list(want)}, not {list(have)}")
    for axis, (a, b) in enumerate(zip(have, want, strict=True)):
        yield equal(a, b, f"axis {axis} of {what} must have size ", b, ", not ", a)


@contextmanager
def _checked(r: RoutineBuilder, position: Expr, extent: Index) -> Iterator[Index]:
    """Yields a checked position. One outside the axis skips the block, and fails the run.

    Negative positions count from the end.
    """
    wide = r.let(cast(position, INT64))
    index = to_index(select(wide < 0, wide + extent, wide))
    with r.when(~in_range(index, extent)):
        r.fail("index ", wide, " is out of range for an axis of size ", extent)
    with r.otherwise():
        yield index


def _scatter(requirements: Requirements) -> Callable[[Callable[..., None]], Operator]:
    """Turns a function that changes a tensor into an operator that changes a copy of it."""

    def define(change: Callable[..., None]) -> Operator:
        def routine(copies: bool, x: Tensor, *operands: Tensor, **attributes: Any) -> Tensor:
            r = RoutineBuilder(change.__name__)
            y = r.output(x.shape, x.dtype)
            if copies:
                with r.rows(x.shape[:-1], x.shape[-1] // 8) as row, r.elements(x.shape[-1:]) as at:
                    r.store(y, row + at, x[row + at])
            change(r, y, *operands, **attributes)
            return r.finish()[0]

        name, in_place = change.__name__, partial(routine, False)
        declare = operator(Kind.OPAQUE, name=name, requirements=requirements, in_place=in_place)
        return declare(partial(routine, True))

    return define


def _update(r: RoutineBuilder, y: Tensor, at: Indices, value: Expr, op: str | None) -> None:
    if op and y.dtype is BOOL:
        op = {"add": "or", "mul": "and"}.get(op, op)
    r.store(y, at, call(op, y[at], value) if op else value)


def _elements_fit(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None
) -> Iterator[Requirement]:
    yield from same_shape("the updates", updates.shape, indices.shape)
    for other, (have, want) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis:
            yield at_least(have, want, f"on axis {other} there are ", want, " indices for ", have)


@_scatter(_elements_fit)
def scatter_elements(
    r: RoutineBuilder, y: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None
) -> None:
    """Writes each update at its index, which replaces its own position along `axis`.

    `op` merges an update into an element.
    """
    with r.nest(indices.shape) as i, _checked(r, indices[i], y.shape[axis]) as position:
        _update(r, y, replaced(i, axis, position), updates[i], op)


def _depth(indices: Tensor) -> int:
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    return depth


def _slices_fit(
    x: Tensor, indices: Tensor, updates: Tensor, *, op: str | None
) -> Iterator[Requirement]:
    return same_shape("the updates", updates.shape, indices.shape[:-1] + x.shape[_depth(indices) :])


@_scatter(_slices_fit)
def scatter_nd(
    r: RoutineBuilder, y: Tensor, indices: Tensor, updates: Tensor, *, op: str | None
) -> None:
    """Writes updates to the slices of `y` that the rows of `indices` point to.

    The last axis of `indices`, of fixed size, holds positions on the first axes of `y`.
    """
    depth = _depth(indices)
    with r.nest(indices.shape[:-1]) as i, ExitStack() as checks:
        found = tuple(
            checks.enter_context(_checked(r, indices[(*i, axis)], y.shape[axis]))
            for axis in range(depth)
        )
        with r.elements(y.shape[depth:]) as rest:
            _update(r, y, found + rest, updates[i + rest], op)


def _run_fits(
    x: Tensor, run: Tensor, starts: Tensor, *, axis: int, circular: bool
) -> Iterator[Requirement]:
    have, want = x.shape[axis], run.shape[axis]
    yield from same_shape("the update", run.shape, replaced(x.shape, axis, want))
    yield from same_shape("the write indices", starts.shape, x.shape[:1])
    yield at_least(have, want, "an update of length ", want, " does not fit a cache of ", have)


def _misfit(start: Expr, extent: Index) -> tuple[str | Expr | Index, ...]:
    return "an update at ", start, " does not fit a cache of length ", extent


def _write_run(x: Tensor, run: Tensor, starts: Tensor, *, axis: int, circular: bool) -> Tensor:
    r, extent = RoutineBuilder("overwrite"), x.shape[axis]
    y, places = r.output(x.shape, x.dtype), extent - run.shape[axis] + 1
    if not circular:
        with r.loop(x.shape[0]) as n, r.when(~in_range(to_index(starts[n]), places)):
            r.fail(*_misfit(starts[n], extent))
    with r.rows(run.shape[:-1], run.shape[-1] // 8) as row:
        start = starts[row[0]]
        first = to_index(r.let(call("rem", start, extent) if circular else start))
        fits = nullcontext() if circular else r.when(in_range(first, places))
        with fits, r.elements(run.shape[-1:]) as column:
            i = row + column
            position = (first + i[axis]) % maximum(extent, 1) if circular else first + i[axis]
            r.store(y, replaced(i, axis, position), run[i])
    return r.finish()[0]


@operator(Kind.INJECTIVE, requirements=_run_fits, in_place=_write_run)
def overwrite(x: Tensor, run: Tensor, starts: Tensor, *, axis: int, circular: bool) -> Tensor:
    """Returns `x` with `run` laid along `axis`, from a start that varies with the first axis."""
    extent, length = x.shape[axis], run.shape[axis]

    def element(i: Indices) -> Expr:
        start = starts[i[0]]
        if circular:
            offset = (i[axis] - to_index(call("rem", start, extent))) % maximum(extent, 1)
        else:
            offset = i[axis] - to_index(start)
        value = guard(in_range(offset, length), run[replaced(i, axis, offset)], x[i])
        if circular:
            return value
        outside = fail(x.dtype, *_misfit(start, extent))
        return guard(in_range(to_index(start), extent - length + 1), value, outside)

    return compute("overwrite", x.shape, element)
