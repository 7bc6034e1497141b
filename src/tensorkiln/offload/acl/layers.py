"""Describes what the shim can be asked to run: one function of the library, and its tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

from tensorkiln.base.dtypes import DTYPES
from tensorkiln.offload.interface import Tensor

Pair = tuple[int, int]
"""For the height, and for the width."""

Numbers = Tensor | float
"""A constant with a number for each channel or position, or one number for them all."""


class Unsuitable(Exception):
    """Says why the library is not given an expression."""


class LayerKind(IntEnum):
    CONVOLUTION = 0
    DEPTHWISE = 1
    DENSE = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4
    ADD = 5
    RESHAPE = 6


@dataclass(frozen=True)
class LayerOperand:
    """Describes a dense tensor. A code `q` in it stands for `(q - zero) * scale`."""

    tensor: Tensor
    shape: tuple[int, ...]
    """As the library sees it, outermost first."""
    scale: float = 1.0
    zero: int = 0

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.tensor.dtype].size

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * DTYPES[self.tensor.dtype].size


@dataclass(frozen=True)
class LayerWindow:
    size: Pair = (1, 1)
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    @property
    def is_padded(self) -> bool:
        return any(self.before + self.after)


@dataclass(frozen=True)
class AclLayer:
    kind: LayerKind
    input: LayerOperand
    output: LayerOperand
    other: LayerOperand | None = None
    """The weights, or the second addend."""
    window: LayerWindow = LayerWindow()
    bias: Numbers = 0
    """Added to integer sums."""
    shift: Numbers = 0
    """Added to the sums once they are multiplied by `factor`."""
    factor: float = 1.0
    divisors: Tensor | None = None
    """Of an average, for each position, where they are not all the same."""
    counts_padding: bool = False
    relu_ceiling: float | None = None
    """If there is a ReLU, the most that it lets through, which may be infinity."""

    @property
    def operands(self) -> tuple[LayerOperand, ...]:
        return tuple(x for x in (self.input, self.other, self.output) if x)
