"""Reads what the two libraries' layers have in common: their types, and what follows a product."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.graph.pattern import Pattern, anything, op
from tensorkiln.offload.epilogues import is_along, is_whole, steps_between
from tensorkiln.offload.interface import Match, Tensor
from tensorkiln.runtime.manifest import SharedLibrary

ADVICE = "Install NVIDIA's libraries: pip install 'tensorkiln[cuda-libraries]'."
CUBLAS_LT = SharedLibrary("libcublasLt.so.13", ADVICE, distribution="nvidia-cublas")
OPERAND_ALIGNMENT = 16
"""What the libraries are promised of each address. It is all that their vector loads need."""

_TYPES = ("float32", "float16", "bfloat16")
_MOST_STEPS = 4
_MOST_ELEMENTS = 1 << 31
"""Many of the libraries' kernels have 32-bit indices."""


def maybe_widened(source: Pattern) -> Pattern:
    return op("decode", source) | source


def with_epilogue(anchor: Pattern) -> Pattern:
    """Matches a product, a few elementwise operators after it, and then perhaps a cast."""
    chain = anchor = anchor.named("anchor")
    for _ in range(_MOST_STEPS):
        chain = anchor | op("add mul div max min", chain, maybe_widened(anything()))
    return op("cast", chain) | chain


def stored(operand: Tensor) -> Tensor:
    """Returns the tensor in memory that an operand is a view of."""
    return stored(operand.operands[0]) if operand.operator else operand


@dataclass(frozen=True)
class Epilogue:
    """Holds what follows a product: a scale, then two sums, and then a clip from 0 to a limit."""

    result: Tensor
    scale: float = 1.0
    bias: Tensor | None = None
    residual: Tensor | None = None
    limit: float | None = None
    """Infinite for a ReLU, and None without one."""


def epilogue_of(match: Match, channels: int) -> Epilogue | str:
    """Returns what follows a match's product, or the reason to decline the match.

    A bias lies along the axis `channels`.
    """
    anchor, result = match.named["anchor"], match.result
    if reason := _misfit(anchor, result):
        return reason
    steps = steps_between(anchor, result.operands[0] if result.operator == "cast" else result)
    scale, bias, residual, limit = 1.0, None, None, None
    for position, (operator, operand) in enumerate(steps):
        number = operand.scalar
        if operator in ("mul", "div"):
            if position or number is None or not 2.0**-126 <= abs(number) <= 2.0**126:
                return f"{operator} is fused only with one ordinary number, and before all else"
            scale = number if operator == "mul" else 1 / number
        elif operator == "max" and number == 0 and limit is None:
            limit = math.inf
        elif operator == "min" and number is not None and number > 0 and limit == math.inf:
            limit = number
        elif operator != "add" or limit is not None:
            return f"it has no {operator} in this place"
        elif not _is_exact(operand) or stored(operand).dtype != result.dtype:
            return f"an addend is {stored(operand).dtype}, and the result {result.dtype}"
        elif bias is None and is_along(stored(operand), anchor, channels):
            bias = stored(operand)
        elif residual is None and is_whole(stored(operand), anchor):
            residual = stored(operand)
        else:
            return "it adds only one bias for each channel, and one tensor of the result's shape"
    return Epilogue(result, scale, bias, residual, limit)


def _misfit(anchor: Tensor, result: Tensor) -> str | None:
    factors = [stored(x) for x in anchor.operands]
    dtype, other = (x.dtype for x in factors)
    if unknown := next((x.dtype for x in (anchor, *factors) if x.dtype not in _TYPES), None):
        return f"only {', '.join(_TYPES)} are offloaded, not {unknown}"
    if anchor.dtype != "float32" or not all(map(_is_exact, anchor.operands)):
        return "an operand is decoded by more than a widening to float32"
    if dtype != other:
        return f"its operands are stored as {dtype} and {other}, and must have one type"
    if result.dtype not in (dtype, "float32"):
        return f"a product of {dtype} cannot be stored as {result.dtype}"
    if any(x.scalar is not None for x in factors):
        return "it only multiplies by one number"
    if max(math.prod(x.shape) for x in (anchor, *factors)) >= _MOST_ELEMENTS:
        return "a tensor has 2^31 elements or more"
    return None if result.shape == anchor.shape else "what follows it broadcasts the result"


def _is_exact(view: Tensor) -> bool:
    """Says whether a view has the values of the tensor in memory."""
    if view.operator == "decode" and (view.attributes["by"], view.dtype) != ("cast", "float32"):
        return False
    return all(map(_is_exact, view.operands))
