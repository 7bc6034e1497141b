"""Reads, from the elements of an attention, which heads share keys and what its masks do.

It looks at inlined expressions and not at operators, so every spelling gives the same answers.
"""

from __future__ import annotations

import math

from tensorkiln.ir.expr import FALSE, TRUE, Call, Const, Expr, Load, loads_in, nonnegative, select
from tensorkiln.ir.index import variable
from tensorkiln.ir.node import Rewriter
from tensorkiln.ir.tensor import Indices, Tensor, inlined
from tensorkiln.ops.elementwise import broadcast_indices
from tensorkiln.targets.common.attention import AttentionParts

_MOST_SHARERS = 128


def element_of(x: Tensor, indices: Indices, *kept: Tensor) -> Expr:
    """Returns an element of a broadcast operand, in terms of inputs, reductions and `kept`."""
    stages = [tensor.stage for tensor in kept]
    return inlined(x[broadcast_indices(x.shape, indices)], lambda stage: stage not in stages)


def with_loads_of(value: Expr, tensor: Tensor, replacement: Expr) -> Expr:
    return Rewriter(
        lambda term: replacement if isinstance(term, Load) and term.tensor is tensor else term
    )(value)


def _position_in(shape: Indices, prefix: str) -> Indices:
    return tuple(variable(f"{prefix}{axis}", extent).value for axis, extent in enumerate(shape))


def heads_in_group(parts: AttentionParts) -> int:
    """Counts the neighbouring heads that read the same keys and values."""
    batch = parts.scoring.results[0].shape[:-2]

    def is_shared(x: Tensor, group: int) -> bool:
        *outer, head = _position_in((*batch[:-1], batch[-1] // group), "b")
        member = variable("member", group)
        position = (*outer, head * group + member, *_position_in(x.shape[-2:], "i"))
        return member not in element_of(x, position).variables

    for group in range(_MOST_SHARERS, 1, -1) if batch else ():
        if batch[-1] % group == 0 and all(is_shared(x.operands[1], group) for x in parts.products):
            return group
    return 1


def zeroing_of(parts: AttentionParts, position: Indices) -> Expr | None:
    """Returns when a row's weights are replaced by zeros, or None if more than that is done.

    Exporters do so for rows that see no key. They know those by the mask, or by NaN in the softmax,
    which is then in the whole row. `position` is the row's.
    """
    (softmax,) = parts.softmax.results
    key = variable("key", softmax.shape[-1])
    own = softmax[(*position, key.value)]
    value = element_of(parts.mixing.operands[0], (*position, key.value), softmax)
    if value is own:
        return FALSE
    if not isinstance(value, Call) or value.op != "select" or own not in value.operands[1:]:
        return None
    condition, first, second = value.operands
    test, other = (~condition, second) if first is own else (condition, first)
    if not isinstance(other, Const) or other.value != 0:
        return None
    is_number = own.equal(own)
    is_by_mask = key not in test.variables and not _reads(test, softmax)
    return test if is_by_mask or test is ~is_number else None


def only_zeroes_rows(parts: AttentionParts) -> bool:
    """Says whether `zeroing_of` describes all that is done to the weights after the softmax."""
    return zeroing_of(parts, _position_in(parts.scoring.results[0].shape[:-1], "i")) is not None


def normalised(parts: AttentionParts, row: Indices, total: Expr, mass: Expr) -> Expr:
    """Returns an element of the result, from its weighted sum and the sum of its row's weights."""
    # A row whose keys are all masked has no mass, and gives NaN as a plain softmax does.
    share = 1 / select(nonnegative(parts.scoring.results[0].shape[-1] - 1), mass, 1)
    zeroing = zeroing_of(parts, row)
    assert zeroing is not None
    return select(with_loads_of(zeroing, parts.softmax.results[0], mass * share), 0, total * share)


def is_hidden(logit: Expr, scores: Tensor) -> Expr:
    """Returns a condition, which reads no score, under which a logit is minus infinity.

    It takes the score to be finite.
    """
    if not _reads(logit, scores):
        return _is_minus_infinity(logit)
    if isinstance(logit, Call) and logit.op == "add":
        first, second = (is_hidden(operand, scores) for operand in logit.operands)
        return first | second
    if isinstance(logit, Call) and logit.op == "select" and not _reads(logit.operands[0], scores):
        condition, *sides = logit.operands
        return select(condition, *(is_hidden(side, scores) for side in sides))
    return FALSE


def _is_minus_infinity(value: Expr) -> Expr:
    if isinstance(value, Const):
        return TRUE if value.value == -math.inf else FALSE
    return value.equal(-math.inf)


def _reads(value: Expr, tensor: Tensor) -> bool:
    return any(load.tensor is tensor for load in loads_in([value]))
