"""Reads the parts of a matched expression as the library's tensors and windows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.offload import Match, Pattern, Tensor, anything, op
from tensorkiln.offload.acl.layers import LayerOperand, LayerWindow, Unsuitable

MOST_BYTES = 2**31 - 1
"""The library's offsets are 32-bit."""


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Returns a tensor's axes in memory order throughout a region: an image is channels-last."""
    rank = len(tensor.shape)
    return (0, 2, 3, 1) if rank == 4 else tuple(range(rank))


def stored(tensor: Tensor) -> LayerOperand:
    if tensor.scalar is not None:
        raise Unsuitable("an operand is a single number")
    whole = LayerOperand(tensor, tuple(tensor.shape[axis] for axis in order_of(tensor)))
    if whole.bytes > MOST_BYTES:
        raise Unsuitable("a tensor has 2 GiB or more")
    return whole


def operand(tensor: Tensor) -> LayerOperand:
    if tensor.dtype not in ("float32", "uint8"):
        raise Unsuitable(f"{tensor.dtype} is neither float32 nor uint8")
    return stored(tensor)


def rows(tensor: Tensor) -> LayerOperand:
    """Returns a tensor as a matrix, with the same innermost dimension."""
    whole = operand(tensor)
    return replace(whole, shape=(math.prod(whole.shape[:-1]), *(whole.shape[-1:] or (1,))))


def floats(name: str) -> Pattern:
    """Returns a pattern for any value that is not dequantised from codes.

    Our own code reads codes in place, so it is no gain to expand them for the library.
    """
    return Pattern(name=name, accepts=lambda value: not value.producer("dequantise"))


def dequantised(name: str) -> Pattern:
    return op("dequantise", anything(name), anything(f"{name}_scale"), anything(f"{name}_zero"))


def quantised(reals: Pattern) -> Pattern:
    return op("quantise", reals, anything("y_scale"), anything("y_zero"))


def one_number(tensor: Tensor, what: str) -> float:
    if tensor.scalar is None:
        raise Unsuitable(f"{what} is not one constant for the whole tensor")
    return tensor.scalar


def scale_of(scale: Tensor) -> float:
    require_float(scale)
    step = one_number(scale, "the scale")
    if not 1e-15 < step < 1e15:
        raise Unsuitable(f"the scale {step:g} is out of range")
    return step


def coded(codes: LayerOperand, match: Match, name: str) -> LayerOperand:
    """Returns `codes` with the scale and zero point that the match gives them under this name."""
    if codes.tensor.dtype != "uint8":
        raise Unsuitable(f"its codes are {codes.tensor.dtype}, not uint8")
    scale, zero = match.named.get(f"{name}_scale"), match.named[f"{name}_zero"]
    step = scale_of(scale) if scale else 1.0
    return replace(codes, scale=step, zero=int(one_number(zero, "the zero point")))


def window_of(size: Sequence[int], attributes: Mapping[str, Any]) -> LayerWindow:
    if len(size) != 2:
        raise Unsuitable(f"the window is {len(size)}-D, not 2-D")
    names = ("strides", "dilations", "before", "after")
    return LayerWindow((size[0], size[1]), **{name: tuple(attributes[name]) for name in names})


def require_float(tensor: Tensor) -> None:
    if tensor.dtype != "float32":
        raise Unsuitable(f"it computes in {tensor.dtype}, not in float32 or quantised uint8")


def require_shape(result: Tensor, inner: Tensor) -> None:
    if result.shape != inner.shape:
        raise Unsuitable("an operand broadcasts the result to a larger shape")
