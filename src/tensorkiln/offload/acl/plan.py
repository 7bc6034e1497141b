"""Writes a region's layers as the structs of `plan.h`, and explains the shim's statuses."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from tensorkiln.codegen.memory_plan import Arena
from tensorkiln.offload import Tensor
from tensorkiln.offload.acl.layers import AclLayer, LayerOperand, Numbers

_REGION = struct.Struct("<2q")
_TENSOR = struct.Struct("<8qd")
_NUMBERS = struct.Struct("<qd")
_OPTIONS = struct.Struct("<14q2d")
_ELEMENTS = ("float32", "uint8", "int8")
_ARGUMENT, _SCRATCH = 1, 2
_FAULTS = (
    "asks for padding in a tensor, and would corrupt a dense buffer",
    "is rejected by this release of the library",
    "has a bias that could overflow int32",
    "ran out of memory",
)
"""In the order of `Fault` in `plan.h`."""


def region_plan(layers: Sequence[AclLayer], arguments: Sequence[Tensor], winograd: bool) -> bytes:
    """Encodes a region's layers for the shim.

    `arguments` are the tensors that the caller passes. All others go in the region's scratch.
    """
    positions = {tensor: number for number, tensor in enumerate(arguments)}
    offsets, scratch_bytes = _scratch_offsets(layers, positions)

    def described(operand: LayerOperand | None) -> bytes:
        if operand is None:
            return bytes(_TENSOR.size)
        x = operand.tensor
        place = (_ARGUMENT, positions[x]) if x in positions else (_SCRATCH, offsets[x])
        extents = (*operand.shape[::-1], *[1] * (4 - len(operand.shape)))
        return _TENSOR.pack(*place, _ELEMENTS.index(x.dtype), *extents, operand.zero, operand.scale)

    def numbers(x: Numbers) -> bytes:
        return _NUMBERS.pack(positions[x], 0) if isinstance(x, Tensor) else _NUMBERS.pack(-1, x)

    parts = [_REGION.pack(len(layers), scratch_bytes)]
    for layer in layers:
        window, ceiling = layer.window, layer.relu_ceiling
        parts += map(described, (layer.input, layer.other, layer.output))
        parts += map(numbers, (layer.bias, layer.shift, layer.divisors or 0))
        geometry = window.size + window.strides + window.dilations + window.before + window.after
        flags = layer.counts_padding, winograd, ceiling is not None
        reals = math.inf if ceiling is None else ceiling, layer.factor
        parts.append(_OPTIONS.pack(layer.kind, *geometry, *flags, *reals))
    return b"".join(parts)


def statuses(layers: Sequence[AclLayer]) -> dict[int, str]:
    """Returns the message for each of the shim's statuses: one for each fault in each layer."""
    messages = (
        f"{layer.kind.name.lower()} from {list(layer.input.shape)} to {list(layer.output.shape)} "
        f"{fault}. Compile without -libs=acl"
        for layer in layers
        for fault in _FAULTS
    )
    return dict(enumerate(messages, 1))


def _scratch_offsets(
    layers: Sequence[AclLayer], arguments: dict[Tensor, int]
) -> tuple[dict[Tensor, int], int]:
    last_use = {operand.tensor: layer for layer in layers for operand in layer.operands}
    arena, offsets = Arena(), dict[Tensor, int]()
    for layer in layers:
        if layer.output.tensor not in arguments:
            offsets[layer.output.tensor] = arena.take(layer.output.bytes)
        for tensor in dict.fromkeys(operand.tensor for operand in layer.operands):
            if tensor in offsets and last_use[tensor] is layer:
                arena.release(offsets[tensor])
    return offsets, arena.size
