"""Decodes GGUF's quantised blocks. A format is a function from a block's bytes to an element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.base.dtypes import (
    BOOL,
    FLOAT4_E2M1,
    FLOAT8_E4M3FN,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT2,
    UINT4,
    UINT8,
    UINT16,
)
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import (
    Expr,
    bitcast,
    cast,
    choose,
    const,
    from_index,
    nonnegative,
    select,
    to_index,
)
from tensorkiln.ir.index import Index, maximum
from tensorkiln.ir.sub_byte import as_code
from tensorkiln.ir.tensor import Tensor, compute

_FIELD_TYPES = {1: BOOL, 2: UINT2, 4: UINT4}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class _Block:
    """Reads one block's fields, by their offsets in bytes. Integers are int32."""

    blocks: Tensor
    number: Index

    def byte(self, at: Index) -> Expr:
        return cast(self.blocks[self.number, at], INT32)

    def signed(self, at: Index) -> Expr:
        return cast(self.byte(at), INT8)

    def word(self, at: Index) -> Expr:
        return self.byte(at) | (self.byte(at + 1) << 8)

    def half(self, at: Index) -> Expr:
        return _real(bitcast(cast(self.word(at), UINT16), FLOAT16))

    def bits(self, at: int, width: int, run: int, j: Index) -> Expr:
        """Reads field `j`, where each `run` bytes give their lowest fields first, then the next."""
        per_byte = 8 // width
        shift = from_index(j // run % per_byte * width, INT32)
        byte = self.byte(at + j // (run * per_byte) * run + j % run)
        field = (byte >> shift) & ((1 << width) - 1)
        # Its type tells a schedule how few bits it needs when it is packed anew.
        return cast(as_code(field, _FIELD_TYPES[width]), INT32)


def _real(x: Expr) -> Expr:
    return cast(x, FLOAT32)


def _looked_up(table: Sequence[int], position: Index) -> Expr:
    return choose(position, [const(entry, INT32) for entry in table])


def _five_bits(block: _Block, at: int, j: Index) -> Expr:
    return block.bits(at + 4, 4, 16, j) | (block.bits(at, 1, 1, j) << 4)


def _q8_k(block: _Block, j: Index) -> Expr:
    return bitcast(block.word(0) | (block.word(2) << 16), FLOAT32) * _real(block.signed(4 + j))


def _q2_k(block: _Block, j: Index) -> Expr:
    pair, code = block.byte(j // 16), _real(block.bits(16, 2, 32, j))
    return block.half(80) * _real(pair & 15) * code - block.half(82) * _real(pair >> 4)


def _q3_k(block: _Block, j: Index) -> Expr:
    scale = block.bits(96, 4, 8, j // 16) | (block.bits(104, 2, 4, j // 16) << 4)
    code = block.bits(32, 2, 32, j) | (block.bits(0, 1, 32, j) << 2)
    return block.half(108) * _real(scale - 32) * _real(code - 4)


def _q4_or_5_k(has_fifth_bit: bool, block: _Block, j: Index) -> Expr:
    group = j // 32

    def six_bits(at: int, shift: int) -> Expr:
        own, shared = block.byte(at + group % 4), block.byte(12 + group % 4)
        return _real(
            select(nonnegative(3 - group), own & 63, (shared >> shift) & 15 | own >> 6 << 4)
        )

    code = block.bits(48 if has_fifth_bit else 16, 4, 32, j)
    if has_fifth_bit:
        code = code | (block.bits(16, 1, 32, j) << 4)
    return block.half(0) * six_bits(4, 0) * _real(code) - block.half(2) * six_bits(8, 4)


def _q6_k(block: _Block, j: Index) -> Expr:
    code = block.bits(0, 4, 64, j) | (block.bits(128, 2, 32, j) << 4)
    return block.half(208) * _real(block.signed(192 + j // 16)) * _real(code - 32)


def _iq4_level(block: _Block, at: int, j: Index) -> Expr:
    return _real(_looked_up(_IQ4_LEVELS, to_index(block.bits(at, 4, 16, j))))


def _iq4_xs(block: _Block, j: Index) -> Expr:
    scale = block.bits(4, 4, 1, j // 32) | (block.bits(2, 2, 1, j // 32) << 4)
    return block.half(0) * _real(scale - 32) * _iq4_level(block, 8, j)


def _tq1_0(block: _Block, j: Index) -> Expr:
    """Decodes TQ1_0, where each byte is a fraction whose digits in base 3 are the codes."""

    def digit(at: int, run: int, first: int) -> Expr:
        k = maximum(j - first, 0)
        return block.byte(at + k % run) * _looked_up((1, 3, 9, 27, 81), k // run)

    later = select(nonnegative(j - 240), digit(48, 4, 240), digit(32, 16, 160))
    fraction = select(nonnegative(j - 160), later, digit(0, 32, 0)) & 255
    return block.half(52) * _real((fraction * 3 >> 8) - 1)


def _e2m1(code: Expr) -> Expr:
    """Decodes an E2M1 code, without the negative zero that these formats lack."""
    return _real(bitcast(cast(select(code.equal(8), 0, code), UINT8), FLOAT4_E2M1))


def _mxfp4(block: _Block, j: Index) -> Expr:
    """Decodes MXFP4, where the last exponent is a number, unlike in E8M0.

    The scale is applied as a half of it, and 2.
    """
    exponent = block.byte(0)
    halved = select(exponent < 2, const(1 << 21, INT32) << exponent, (exponent - 1) << 23)
    return bitcast(halved, FLOAT32) * (_e2m1(block.bits(1, 4, 16, j)) * 2)


def _nvfp4(block: _Block, j: Index) -> Expr:
    """Decodes NVFP4, whose scales are E4M3 without its sign.

    What would be its two NaNs are 0 and 480.
    """
    code = block.byte(j // 16)
    scale = _real(bitcast(cast(code & 127, UINT8), FLOAT8_E4M3FN))
    scale = select(code.equal(127), 0, select(code.equal(255), 480, scale))
    return scale * _e2m1(block.bits(4, 4, 8, j))


@dataclass(frozen=True)
class PackedFormat:
    elements: int
    bytes: int
    element: Callable[[_Block, Index], Expr]


PACKED_FORMATS = {
    f"gguf:{name}": PackedFormat(*layout)
    for name, layout in dict[str, tuple[int, int, Callable[[_Block, Index], Expr]]](
        q1_0=(128, 18, lambda b, j: b.half(0) * _real(b.bits(2, 1, 1, j) * 2 - 1)),
        q2_0=(64, 18, lambda b, j: b.half(0) * _real(b.bits(2, 2, 1, j) - 1)),
        q4_0=(32, 18, lambda b, j: b.half(0) * _real(b.bits(2, 4, 16, j) - 8)),
        q4_1=(32, 20, lambda b, j: b.half(0) * _real(b.bits(4, 4, 16, j)) + b.half(2)),
        q5_0=(32, 22, lambda b, j: b.half(0) * _real(_five_bits(b, 2, j) - 16)),
        q5_1=(32, 24, lambda b, j: b.half(0) * _real(_five_bits(b, 4, j)) + b.half(2)),
        q8_0=(32, 34, lambda b, j: b.half(0) * _real(b.signed(2 + j))),
        q8_1=(32, 36, lambda b, j: b.half(0) * _real(b.signed(4 + j))),
        q2_k=(256, 84, _q2_k),
        q3_k=(256, 110, _q3_k),
        q4_k=(256, 144, partial(_q4_or_5_k, False)),
        q5_k=(256, 176, partial(_q4_or_5_k, True)),
        q6_k=(256, 210, _q6_k),
        q8_k=(256, 292, _q8_k),
        iq4_nl=(32, 18, lambda b, j: b.half(0) * _iq4_level(b, 2, j)),
        iq4_xs=(256, 136, _iq4_xs),
        tq1_0=(256, 54, _tq1_0),
        tq2_0=(256, 66, lambda b, j: b.half(64) * _real(b.bits(0, 2, 32, j) - 1)),
        mxfp4=(32, 17, _mxfp4),
        nvfp4=(64, 36, _nvfp4),
    ).items()
}


@operator(Kind.INJECTIVE)
def decode_blocks(blocks: Tensor, *, format: str) -> Tensor:
    """Decodes each block's row of bytes to a row of float32 elements."""
    packed = PACKED_FORMATS[format]
    shape = (blocks.shape[0], packed.elements)
    return compute("decoded", shape, lambda i: packed.element(_Block(blocks, i[0]), i[1]))
