"""Evaluates tensor expressions with NumPy, at compile time: for folding and for packing.

Each axis is an array that broadcasts against the others, so a whole stage takes a few NumPy calls.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, FLOAT64, Array
from tensorkiln.base.errors import InputError, InternalError
from tensorkiln.ir.execute import execute
from tensorkiln.ir.expr import (
    Call,
    Choose,
    Const,
    Expr,
    Fail,
    Guard,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
    all_of,
    guard,
    local,
    nonnegative,
)
from tensorkiln.ir.index import LIMIT, Extremum, FloorDiv, Index, Mod, Product, Sum, Var, terms_of
from tensorkiln.ir.node import Term
from tensorkiln.ir.scalar_ops import SCALAR_OPS, convert
from tensorkiln.ir.tensor import Routine, Stage, Tensor, stages_of

_CHUNK = 1 << 18
"""Elements evaluated at once: enough to hide Python, few enough to stay in the cache."""


def evaluate(
    outputs: Sequence[Tensor],
    inputs: Mapping[Tensor, Array],
    symbols: Mapping[Any, int] | None = None,
) -> list[Array]:
    """Computes the values of `outputs`. Bad data raises `InputError`, as in generated code."""
    arrays = dict(inputs)
    with np.errstate(all="ignore"):
        for stage in stages_of(outputs, inputs):
            if isinstance(stage, Routine):
                results = execute(stage, arrays, symbols or {}, _Evaluator)
            else:
                results = _evaluate_stage(stage, arrays, symbols or {})
            arrays.update(zip(stage.outputs, results, strict=True))
    return [arrays[output] for output in outputs]


def evaluate_index(index: Index, symbols: Mapping[Any, int]) -> int:
    return int(_Evaluator({}, symbols)(index))


def _evaluate_stage(
    stage: Stage, arrays: Mapping[Tensor, Array], symbols: Mapping[Any, int]
) -> list[Array]:
    shape = [evaluate_index(axis.extent, symbols) for axis in stage.axes]
    reduced = [evaluate_index(axis.extent, symbols) for axis in stage.reduce_axes]
    if (source := _copied_by(stage)) is not None:
        return [arrays[source]]  # Packing starts from such stages, and a weight may be huge.
    results = [np.empty(shape, output.dtype.numpy) for output in stage.outputs]
    if 0 in shape:
        return results
    axes = stage.axes + stage.reduce_axes
    for box in _chunks(shape, math.prod(reduced)):
        ranges = [*box, *map(range, reduced)]
        evaluator = _Evaluator(arrays, symbols, dict(zip(axes, ranges, strict=True)))
        extents = [len(span) for span in ranges]
        values = [
            np.empty(extents, v.dtype.numpy)
            if 0 in reduced
            else np.broadcast_to(evaluator(v), extents)
            for v in _terms_of(stage)
        ]
        if (combine := _ufunc_of(stage)) and 0 not in reduced:
            values = [combine.reduce(values[0], tuple(range(len(shape), len(extents))))]
        elif stage.reducer:
            flat = (*extents[: len(shape)], math.prod(reduced))
            values = _reduce(stage, [value.reshape(flat) for value in values])
        for result, value in zip(results, values, strict=True):
            result[tuple(slice(span.start, span.stop) for span in box)] = value
    return results


def _terms_of(stage: Stage) -> Sequence[Expr]:
    """Returns a stage's values, with its reducer's identity outside its limits."""
    if not stage.limits or not stage.reducer:
        return stage.values
    inside = all_of(map(nonnegative, stage.limits))
    identity = stage.reducer.identity([value.dtype for value in stage.values])
    return [guard(inside, *sides) for sides in zip(stage.values, identity, strict=True)]


def _copied_by(stage: Stage) -> Tensor | None:
    load, *others = stage.values
    if others or stage.reducer or not isinstance(load, Load):
        return None
    is_in_place = load.operands == tuple(axis.value for axis in stage.axes)
    return load.tensor if is_in_place and load.tensor.shape == stage.outputs[0].shape else None


def _chunks(shape: Sequence[int], work: int) -> Iterator[tuple[range, ...]]:
    """Yields boxes that tile `shape`, cutting long axes first to keep `choose` axes whole."""
    steps = list(shape)
    while math.prod(steps) * work > _CHUNK and max(steps, default=1) > 1:
        longest = steps.index(max(steps))
        steps[longest] = (steps[longest] + 1) // 2
    return itertools.product(
        *(
            [range(start, min(start + step, extent)) for start in range(0, extent, step)]
            for extent, step in zip(shape, steps, strict=True)
        )
    )


def _ufunc_of(stage: Stage) -> np.ufunc | None:
    """Returns NumPy's own reduction, unless the order of the terms could cost precision."""
    op, dtype = stage.reducer and stage.reducer.op, stage.values[0].dtype
    if op == "add" and dtype is FLOAT64:
        return np.add
    return {"max": np.maximum, "min": np.minimum}.get(op or "") if dtype is FLOAT32 else None


def _reduce(stage: Stage, values: list[Array]) -> list[Array]:
    """Combines along the last axis, by halves."""
    assert stage.reducer
    dtypes = [value.dtype for value in stage.values]
    left, right = ([local(f"{side}{j}", t) for j, t in enumerate(dtypes)] for side in "ab")
    combined = stage.reducer.combine(left, right)
    identity = [_Evaluator({}, {})(value) for value in stage.reducer.identity(dtypes)]
    first = True
    while first or values[0].shape[-1] > 1:
        length = values[0].shape[-1]
        if spare := (2 - length % 2 if first else length % 2):
            values = [
                np.concatenate([v, np.full((*v.shape[:-1], spare), fill, v.dtype)], -1)
                for v, fill in zip(values, identity, strict=True)
            ]
        halves = [np.split(value, 2, -1) for value in values]
        operands = [half[0] for half in halves] + [half[1] for half in halves]
        evaluator = _Evaluator({}, dict(zip(left + right, operands, strict=True)))
        values, first = [evaluator(value) for value in combined], False
    return [value[..., 0] for value in values]


class _Evaluator:
    def __init__(
        self,
        arrays: Mapping[Tensor, Array],
        known: Mapping[Any, Any],
        ranges: Mapping[Var, range] | None = None,
        active: Any = True,
    ) -> None:
        self._arrays = arrays
        self._ranges = ranges or {}
        self._active = active
        """Where the enclosing guards hold. Elsewhere values are arbitrary, and nothing fails."""
        self._known = known
        self._values: dict[Any, Any] = dict(known)

    def __call__(self, term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        if term not in self._values:
            self._values[term] = self._compute(term)
        return self._values[term]

    def _compute(self, term: Term) -> Any:
        match term:
            case Var():
                span = self._ranges[term]
                return np.arange(span.start, span.stop).reshape(
                    [-1 if var is term else 1 for var in self._ranges]
                )
            case Const():
                return np.array(term.value, term.dtype.numpy)
            case Load():
                return self._load(term)
            case Guard():
                condition = self(term.operands[0])
                sides = (
                    _Evaluator(self._arrays, self._known, self._ranges, self._active & taken)(side)
                    for taken, side in zip((condition, ~condition), term.operands[1:], strict=True)
                )
                return np.where(condition, *sides)
            case Fail():
                return self._fail(term)
        return _apply(term, [self(operand) for operand in term.operands])

    def _load(self, load: Load) -> Array:
        array = self._arrays[load.tensor]
        if array.size == 0:
            return np.zeros((), array.dtype)
        view = self._strided_view(array, load.operands)
        if view is not None:
            return view
        indices = [np.asarray(self(index)) for index in load.operands]
        for index, extent in zip(indices, array.shape, strict=True):
            if (((index < 0) | (index >= extent)) & self._active).any():
                raise InternalError(f"{load} reads outside {load.tensor}")
        clipped = (
            np.clip(i, 0, extent - 1) for i, extent in zip(indices, array.shape, strict=True)
        )
        return np.asarray(array[tuple(clipped)])

    def _strided_view(self, array: Array, indices: Sequence[Index]) -> Array | None:
        """Returns a view, with no copy, for an affine access that stays in range, or else None."""
        strides = dict.fromkeys(self._ranges, 0)
        corner: list[Any] = []
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            terms, first = terms_of(index)
            below = above = 0
            for var, factor in terms.items():
                if not isinstance(var, Var) or var not in self._ranges:
                    return None
                first += factor * self._ranges[var].start
                reach = factor * (len(self._ranges[var]) - 1)
                below, above = below + min(reach, 0), above + max(reach, 0)
                strides[var] += factor * stride
            if first + below < 0 or first + above >= extent:
                return None
            corner.append(slice(first, first + 1))
        shape = [len(self._ranges[var]) if stride else 1 for var, stride in strides.items()]
        start = array[tuple(corner) or ...].view(f"V{array.itemsize}")
        return np.lib.stride_tricks.as_strided(start, shape, list(strides.values())).view(
            array.dtype
        )

    def _fail(self, term: Fail) -> Array:
        active, *details = np.broadcast_arrays(self._active, *map(self, term.operands))
        if active.any():
            quoted = [str(detail[active].flat[0]) for detail in details]
            raise InputError("".join(p if isinstance(p, str) else quoted[p] for p in term.message))
        return np.zeros((), term.dtype.numpy)


def _chosen(position: Array, options: Sequence[Array]) -> Array:
    """Picks options by position. Where that runs along an axis of its own, they are only joined."""
    shape = np.broadcast_shapes((1,) * position.ndim, *map(np.shape, options))
    is_short_line = 1 < position.size <= len(options) and position.size in position.shape
    if is_short_line and len(shape) == position.ndim:
        axis = position.shape.index(position.size)
        if shape[axis] == 1:
            numbers = np.clip(position.ravel(), 0, len(options) - 1)
            return np.concatenate([np.broadcast_to(options[n], shape) for n in numbers], axis)
    result = options[0]
    for number, option in enumerate(options[1:], 1):
        result = np.where(position >= number, option, result)
    return result


def _apply(term: Term, operands: list[Any]) -> Any:
    match term:
        case Sum():
            return sum(x * f for x, f in zip(operands, term.factors, strict=True)) + term.constant
        case Product():
            return math.prod(operands)
        case FloorDiv():
            return operands[0] // np.maximum(operands[1], 1)
        case Mod():
            return operands[0] % np.maximum(operands[1], 1)
        case Extremum():
            return functools.reduce(np.maximum if term.sign > 0 else np.minimum, operands)
        case Indirect():
            return np.clip(operands[0], -LIMIT, LIMIT)
        case IndexValue():
            return np.asarray(operands[0], np.int64).astype(term.dtype.numpy)
        case NonNegative():
            return np.asarray(operands[0] >= 0)
        case Choose():
            return _chosen(np.asarray(operands[0]), operands[1:])
        case Call(op="select"):
            return np.where(*operands)
        case Call(op="cast"):
            return convert(operands[0], term.operands[0].dtype, term.dtype)
        case Call(op="bitcast"):
            return operands[0].view(term.dtype.numpy)
        case Call():
            return np.asarray(SCALAR_OPS[term.op].evaluate(*operands), term.dtype.numpy)
    raise InternalError(f"{term} has no value at compile time")
