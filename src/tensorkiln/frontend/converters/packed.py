"""Converts tensors in the block formats of GGUF files."""

from __future__ import annotations

import math

from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_at_least, expect_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import float_type
from tensorkiln.graph.ir import Value
from tensorkiln.ops.packed import PACKED_FORMATS


@converter("DequantizePacked")
def dequantize_packed(
    b: OnnxBuilder, x: Value, *, format: str, shape: tuple[int, ...], output_dtype: int
) -> Value:
    """Decodes a tensor from the bytes of its GGUF blocks.

    The formats that need codebooks, `gguf:iq1_*` to `gguf:iq3_*`, are not supported.
    """
    if format not in PACKED_FORMATS:
        raise UnsupportedError(f"format {format!r} is not one of {', '.join(PACKED_FORMATS)}")
    packed = PACKED_FORMATS[format]
    expect_rank(x, "the input", 1)
    expect_at_least(0, "a dimension", *shape)
    if not shape or shape[-1] % packed.elements:
        raise ModelError(f"shape {list(shape)} does not end in whole blocks of {packed.elements}")
    blocks = b.reshape(x, (math.prod(shape) // packed.elements, packed.bytes))
    decoded = b.reshape(b.apply("decode_blocks", blocks, format=format), shape)
    return b.cast(decoded, float_type(output_dtype, "output_dtype"))
