"""Expresses elementwise operators as oneDNN's post-operations, in forms that keep NaN.

Its own ReLU and clip turn NaN into their lower bound, which would hide a fault in the data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.offload.dnnl import api
from tensorkiln.offload.interface import Tensor

_LEAST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Eltwise:
    algorithm: int
    alpha: float
    beta: float = 0.0


@dataclass(frozen=True)
class Binary:
    algorithm: int
    operand: Tensor


PostOp: TypeAlias = Eltwise | Binary


def linear(scale: float, shift: float = 0.0) -> Eltwise:
    return Eltwise(api.ELTWISE_LINEAR, scale, shift)


_RELU = (Eltwise(api.ELTWISE_ELU, 0), linear(1))
"""An ELU whose lower half is flat. That half is -0, until 0 is added."""
ONLY_NAN = (_RELU[0], linear(-1), _RELU[0])
"""NaN stays, and all else becomes zero."""


def by_number(operator: str, number: float, earlier: Sequence[PostOp]) -> Sequence[PostOp] | str:
    """Returns the post-operations for an operator with a number, or the reason to decline."""
    match operator:
        case "max" if number == 0:
            return _RELU
        case "min" if number > 0 and tuple(earlier[-len(_RELU) :]) == _RELU:
            return _capped(number)
        case "max" | "min":
            return f"oneDNN's {operator} with {number:g} would lose NaN"
        case "add" | "sub" if math.isfinite(number):
            return [linear(1, number if operator == "add" else -number)]
        case "mul" if math.isfinite(number):
            return [linear(number)]
        case "div" if _LEAST_NORMAL <= abs(number) <= 1 / _LEAST_NORMAL:
            return [linear(1 / number)]
    return f"{operator} with {number:g} is not a post-operation"


def _capped(limit: float) -> list[PostOp]:
    """Returns the post-operations that cap a ReLU's result at `limit`, and keep NaN.

    After a ReLU, only NaN is clipped to -1, and a leaky ReLU with a slope of NaN restores it. Zeros
    are lifted clear of that slope meanwhile.
    """
    return [
        Eltwise(api.ELTWISE_CLIP, -1, limit),
        linear(1, _LEAST_NORMAL),
        Eltwise(api.ELTWISE_RELU, math.nan),
        linear(1, -_LEAST_NORMAL),
    ]
