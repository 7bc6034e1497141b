"""Computes a node at compile time: from constants as an array, or from sizes as indices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.base.dtypes import INT32, INT64, Array
from tensorkiln.base.errors import InputError
from tensorkiln.base.snapshot import drop_pages, spilled
from tensorkiln.graph.inference import Inference
from tensorkiln.graph.ir import Value, indices_in
from tensorkiln.graph.operator import Kind, Operator
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.execute import MOST_STEPS, TooManyStepsError
from tensorkiln.ir.expr import Const, Expr, Load, const, from_index, known_index
from tensorkiln.ir.index import Index, complexity, ravel
from tensorkiln.ir.node import Rewriter, Substitution
from tensorkiln.ir.tensor import Stage, Tensor, stages_of

FREE_ELEMENTS = 1 << 12
_MOST_GROWTH = 2
"""Past `FREE_ELEMENTS`, a result with this many times its operands' elements stays unfolded."""
_MOST_GROWN_ELEMENTS = 1 << 27
"""Nor does folding grow a tensor past this, or a chain of doublings would exhaust memory."""
_MOST_TERMS = 1 << 26
"""Generated code computes a larger stage sooner than NumPy would."""
_SPILLED_BYTES = 1 << 23
"""A result this large waits in a file until it is packed, so that weights are not held twice."""
_MOST_SIZES = 64
_MOST_COMPLEXITY = 1024
"""A more complex size is left to run time, so that sizes do not grow with the graph."""


def fold_constants(
    op: Operator, inputs: Sequence[Value], attributes: Mapping[str, Any], inferred: Inference
) -> list[Array] | None:
    arrays = [value.data for value in inputs if value.data is not None]
    if len(arrays) < len(inputs) or op.kind is Kind.HOST or not op.folds:
        return None
    if any(True for _ in indices_in(tuple(attributes.values()))):
        return None
    if op.kind is Kind.OPAQUE and sum(array.size for array in arrays) > MOST_STEPS:
        return None
    if op.view:
        return [op.view(*arrays, **attributes)]
    allowed = max(FREE_ELEMENTS, _MOST_GROWTH * sum(array.size for array in arrays))
    allowed = min(allowed, max([_MOST_GROWN_ELEMENTS, *(array.size for array in arrays)]))
    if any(math.prod(_fixed(result)) > allowed for result in inferred.results):
        return None
    for stage in stages_of(inferred.results):
        if isinstance(stage, Stage) and stage.reduce_axes:
            terms = math.prod(axis.high + 1 for axis in stage.axes + stage.reduce_axes)
            if terms > _MOST_TERMS:
                return None
    try:
        results = evaluate(inferred.results, dict(zip(inferred.operands, arrays, strict=True)))
    except InputError:
        return None  # Bad data is an error only if the node runs.
    except TooManyStepsError:
        return None
    if any(result.size > FREE_ELEMENTS for result in results):
        drop_pages(arrays)
    return [spilled(x) if x.base is None and x.nbytes >= _SPILLED_BYTES else x for x in results]


def _fixed(tensor: Tensor) -> list[int]:
    return [extent for extent in tensor.shape if isinstance(extent, int)]


def known_elements(value: Value) -> list[Index] | None:
    """Returns an integer or bool value's elements in row-major order, if known without running."""
    if value.data is not None and not value.dtype.is_float:
        return [int(element) for element in value.data.flat]
    node = value.producer("sizes")
    return list(node.attributes["values"]) if node else None


def fold_sizes(inputs: Sequence[Value], inferred: Inference) -> list[Index] | None:
    """Evaluates a small node symbolically, if its operands are sizes and constants."""
    if len(inferred.results) != 1 or not any(value.producer("sizes") for value in inputs):
        return None
    (result,) = inferred.results
    shape = _fixed(result)
    if len(shape) < result.rank or math.prod(shape) > _MOST_SIZES or result.dtype.is_float:
        return None
    operands = dict(zip(inferred.operands, inputs, strict=True))

    def resolve(term: Any) -> Any:
        if not isinstance(term, Load) or not all(isinstance(i, int) for i in term.operands):
            return term
        if not all(isinstance(n, int) and 0 <= i < n for i, n in _bounds(term)):
            return term
        if term.tensor in operands:
            return _element(operands[term.tensor], term)
        return _unrolled(term, rewriter)

    rewriter = Rewriter(resolve)
    elements = [rewriter(result[at]) for at in itertools.product(*map(range, shape))]
    if result.dtype not in (INT64, INT32) and not all(isinstance(e, Const) for e in elements):
        return None
    known = [index for index in map(known_index, elements) if index is not None]
    unread = all(isinstance(index, int) or not index.reads for index in known)
    is_short = all(complexity(index) <= _MOST_COMPLEXITY for index in known)
    return known if len(known) == len(elements) and unread and is_short else None


def _bounds(load: Load) -> list[tuple[int, Index]]:
    return list(zip(load.operands, load.tensor.shape, strict=True))


def _element(value: Value, load: Load) -> Expr:
    if value.data is not None:
        return const(value.data[load.operands].item(), value.dtype)
    elements, position = known_elements(value), ravel(load.operands, value.shape)
    if elements is None or not isinstance(position, int):
        return load
    return from_index(elements[position], value.dtype)


def _unrolled(load: Load, rewriter: Rewriter) -> Expr:
    """Returns the element of a stage, with any reduction written out."""
    stage = load.tensor.stage
    if (
        not isinstance(stage, Stage)
        or math.prod(k.high + 1 for k in stage.reduce_axes) > _MOST_SIZES
    ):
        return load
    extents = [axis.extent for axis in stage.reduce_axes if isinstance(axis.extent, int)]
    if len(extents) < len(stage.reduce_axes):
        return load
    reducer = stage.reducer
    values = reducer.identity([value.dtype for value in stage.values]) if reducer else ()
    for at in itertools.product(*map(range, extents)):
        axes = stage.axes + stage.reduce_axes
        place = Substitution(dict(zip(axes, load.operands + at, strict=True)))
        terms = [rewriter(place(value)) for value in stage.values]
        values = reducer.combine(values, terms) if reducer else terms
    return values[stage.outputs.index(load.tensor)]
