"""Splits a constant that is decoded from narrower ones into what is stored and how it is decoded.

Each narrow term of the decoding becomes a tensor with the constant's own axes, so that a schedule
can lay codes and scales out as it would have laid out their values. A term that is the same along
an axis, or along each block of it, is stored once for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tensorkiln.base.dtypes import BOOL
from tensorkiln.ir.expr import Call, Expr, Load
from tensorkiln.ir.index import FloorDiv, Index, Var, high, maximum, minimum, product, variable
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import Rewriter, Term, substitute, walk
from tensorkiln.ir.sub_byte import byte_of_codes, code_in_byte
from tensorkiln.ir.tensor import Indices, Stage, Tensor, compute, inlined, stages_of

_SUFFIX = "_stored"
_MOST_GROWTH = 1.125
"""Padding and scales that are cut from their blocks may add this much."""


@dataclass(frozen=True)
class StoredForm:
    parts: tuple[Tensor, ...]
    """What is computed at compile time and stored."""
    value: Expr
    """The constant's element at its own axes, from the parts."""


def is_widened(constant: Tensor) -> bool:
    """Says whether a constant's floats come from narrower elements, so that storing it costs."""
    return constant.dtype.is_float and any(
        source.dtype.size < constant.dtype.size and source.dtype is not BOOL
        for source in sources_of(constant)
    )


@lru_cache(maxsize=256)
def stored_form(constant: Tensor, order: tuple[int, ...]) -> StoredForm | None:
    """Splits a constant whose axes will lie in this order, unless the parts would be larger."""
    if not isinstance(stage := constant.stage, Stage) or stage.reducer:
        return None
    value, parts, reads = inlined(stage.values[0]), list[Tensor](), dict[Term, Expr]()
    for term in _stored_terms(value):
        name = f"{constant.name}{_SUFFIX}{len(parts)}"
        part, reads[term] = _part(name, term, stage.axes, order)
        parts.append(part)
    if _bytes(parts) > _MOST_GROWTH * _bytes(sources_of(constant)):
        return None
    return StoredForm(tuple(parts), _replaced(value, reads))


def part_layout(part: Tensor, constant: Tensor, layout: Layout) -> Layout:
    """Gives a part the constant's layout, but for the blocks of axes along which it is shorter.

    The order of the axes must stay, because `precomputed` splits the constant again from that.
    """
    kept = ((a, n) for a, n in layout.parts if not n or part.shape[a] == constant.shape[a])
    return Layout(tuple(kept))


def precomputed(name: str, layout: Layout, tensors: dict[str, Tensor]) -> Tensor:
    """Finds the tensor that a kernel's operand stands for, among an expression's or their parts."""
    if name in tensors:
        return tensors[name]
    constant, _, number = name.rpartition(_SUFFIX)
    form = stored_form(tensors[constant], layout.order)
    assert form
    return form.parts[int(number)]


def sources_of(tensor: Tensor) -> set[Tensor]:
    """Finds the inputs that a tensor is computed from."""
    read = (x for stage in stages_of([tensor]) for x in stage.inputs)
    return {x for x in (tensor, *read) if x.stage is None}


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(high(product(tensor.shape)) * tensor.dtype.size for tensor in tensors)


def _stored_terms(term: Any) -> list[Expr]:
    """Lists the loads, and the narrow numbers that are put together from loaded bits."""
    if not isinstance(term, Term) or not term.reads:
        return []
    if isinstance(term, Load) or (isinstance(term, Call) and _is_code(term)):
        return [term]
    return list(dict.fromkeys(x for operand in term.operands for x in _stored_terms(operand)))


def _is_code(term: Call) -> bool:
    return (
        term.dtype is BOOL if term.op == "cast" else term.op == "bitcast" and term.dtype.is_narrow
    )


def _replaced(term: Any, reads: dict[Term, Expr]) -> Any:
    if not isinstance(term, Term) or not term.reads:
        return term
    if term in reads:
        return reads[term]
    return term.rebuild(tuple(_replaced(operand, reads) for operand in term.operands))


def _part(name: str, term: Expr, axes: Sequence[Var], order: Sequence[int]) -> tuple[Tensor, Expr]:
    """Returns the tensor that stores a term, and the term as a read of it."""
    blocks = [_block_along(term, axis) for axis in axes]
    shape = [math.ceil(high(axis.extent) / n) for axis, n in zip(axes, blocks, strict=True)]
    here = [axis.value // n for axis, n in zip(axes, blocks, strict=True)]

    def element(i: Sequence[Index]) -> Expr:
        firsts = {axis: index * n for axis, index, n in zip(axes, i, blocks, strict=True)}
        return Rewriter(_clamped)(substitute(term, firsts))

    if (count := 8 // term.dtype.bits) <= 1:
        part = compute(name, shape, element)
        return part, part[here]

    # The elements of a byte follow each other in a loop, so that each lane has a byte to itself.
    whole = (axis for axis in reversed(order) if shape[axis] % count == 0)
    along = next(whole, shape.index(max(shape)))

    def moved(i: Sequence[Index], index: Index) -> Indices:
        return (*i[:along], index, *i[along + 1 :])

    def byte(i: Indices) -> Expr:
        return byte_of_codes([element(moved(i, i[along] * count + j)) for j in range(count)])

    packed = compute(name, moved(shape, math.ceil(shape[along] / count)), byte)
    return packed, code_in_byte(lambda at: packed[moved(here, at)], here[along], term.dtype)


def _block_along(term: Expr, axis: Var) -> int:
    """Finds the length of the longest blocks of an axis within which the term does not change."""
    extent = high(axis.extent)
    divisors = {x.operands[1] for x in walk([term]) if isinstance(x, FloorDiv)}
    for length in sorted({extent, *(n for n in divisors if 1 < high(n) < extent)}, reverse=True):
        outer, inner = variable("outer", math.ceil(extent / length)), variable("inner", length)
        if inner not in substitute(term, {axis: outer.value * length + inner.value}).variables:
            return length
    return 1


def _clamped(term: Any) -> Any:
    """Keeps a load in its tensor, since it has left the guard that it may have been under."""
    if not isinstance(term, Load):
        return term
    bounds = zip(term.operands, term.tensor.shape, strict=True)
    return term.tensor[[maximum(minimum(index, extent - 1), 0) for index, extent in bounds]]
