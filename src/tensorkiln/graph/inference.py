"""Infers an operator's tensor expression, result types and checks from its operands' types."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.graph.ir import TensorType
from tensorkiln.graph.operator import Operator, Requirement
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.tensor import Tensor


@dataclass(frozen=True)
class Inference:
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    unproven: tuple[Requirement, ...]

    @property
    def types(self) -> tuple[TensorType, ...]:
        return tuple(TensorType(result.dtype, result.shape) for result in self.results)


@dataclass(frozen=True)
class _Attributes:
    key: Hashable
    values: Mapping[str, Any] = field(compare=False)


def attribute_key(item: Any) -> Hashable:
    """Returns a key that tells 0.0 from -0.0 and 1 from 1.0, unlike `==`, and equates NaNs."""
    if isinstance(item, dict):
        return tuple((name, attribute_key(item[name])) for name in sorted(item))
    if isinstance(item, tuple):
        return tuple(map(attribute_key, item))
    return (item.hex(),) if isinstance(item, float) else item


def infer(op: Operator, types: Sequence[TensorType], attributes: Mapping[str, Any]) -> Inference:
    """Infers what an operator gives for these types. Raises `ModelError` if they do not fit."""
    return _infer(op, tuple(types), _Attributes(attribute_key(dict(attributes)), attributes))


@lru_cache(maxsize=4096)
def _infer(op: Operator, types: tuple[TensorType, ...], attributes: _Attributes) -> Inference:
    operands = tuple(Tensor(f"x{j}", t.shape, t.dtype) for j, t in enumerate(types))
    wanted = op.requirements(*operands, **attributes.values) if op.requirements else ()
    unproven = tuple(filter(None, map(remainder_of, wanted)))
    return Inference(operands, results_of(op, operands, attributes.values), unproven)


def results_of(
    op: Operator, operands: Sequence[Tensor], attributes: Mapping[str, Any]
) -> tuple[Tensor, ...]:
    results = op.compute(*operands, **attributes)
    return (results,) if isinstance(results, Tensor) else tuple(results)


def remainder_of(requirement: Requirement) -> Requirement | None:
    """Returns the part of a requirement that has to wait for run time, if any.

    Raises `ModelError` if it cannot hold.
    """
    margins = tuple(margin for margin in requirement.margins if not is_nonnegative(margin))
    if any(is_nonnegative(-1 - margin) for margin in margins):
        raise ModelError("".join(map(str, requirement.message)))
    return Requirement(margins, requirement.message) if margins else None
