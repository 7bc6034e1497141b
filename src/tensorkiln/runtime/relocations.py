"""Applies the relocations of x86-64 and AArch64, as their ELF supplements define them.

It has those that position-independent code uses. Each function takes all those of one type at once.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tensorkiln.base.dtypes import Array


class Relocation(NamedTuple):
    name: str
    reaches: Literal["symbol", "stub", "slot"]
    """The symbol itself; its stub, if it is imported; or the slot that holds its address."""
    encode: Callable[[Array, Array], Array]
    """From targets and places, the bits to store. Raises `OverflowError` if they do not fit."""
    mask: int
    """The bits of the place that it replaces."""


class InstructionSet(NamedTuple):
    relocations: Mapping[int, Relocation]
    stub: bytes
    """Code that jumps to the address in a slot."""
    stub_relocations: tuple[tuple[int, int, int], ...]
    """The offset, type and addend of each relocation that points the stub at its slot."""


def _signed(values: Array, bits: int) -> Array:
    if ((values + (1 << bits - 1)) >> bits).any():
        raise OverflowError("its target is out of range")
    return values


def _scaled(values: Array, shift: int) -> Array:
    if (values & (1 << shift) - 1).any():
        raise OverflowError("its target is misaligned")
    return values >> shift


def _absolute(targets: Array, places: Array) -> Array:
    return targets


def _relative_64(targets: Array, places: Array) -> Array:
    distances: Array = targets - places
    return distances


def _relative_32(targets: Array, places: Array) -> Array:
    return _signed(targets - places, 32)


def _branch(targets: Array, places: Array) -> Array:
    return _signed(_scaled(targets - places, 2), 26)


def _page(targets: Array, places: Array) -> Array:
    pages = _signed((targets >> 12) - (places >> 12), 21)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(shift: int, targets: Array, places: Array) -> Array:
    return _scaled(targets & 0xFFF, shift) << 10


_WHOLE_64 = -1
_WHOLE_32, _IMM26, _IMM12, _ADR = 0xFFFFFFFF, 0x3FFFFFF, 0xFFF << 10, 0x60FFFFE0

_X86_64 = {
    1: Relocation("R_X86_64_64", "symbol", _absolute, _WHOLE_64),
    2: Relocation("R_X86_64_PC32", "symbol", _relative_32, _WHOLE_32),
    4: Relocation("R_X86_64_PLT32", "stub", _relative_32, _WHOLE_32),
    9: Relocation("R_X86_64_GOTPCREL", "slot", _relative_32, _WHOLE_32),
    24: Relocation("R_X86_64_PC64", "symbol", _relative_64, _WHOLE_64),
    41: Relocation("R_X86_64_GOTPCRELX", "slot", _relative_32, _WHOLE_32),
    42: Relocation("R_X86_64_REX_GOTPCRELX", "slot", _relative_32, _WHOLE_32),
}
_AARCH64 = {
    257: Relocation("R_AARCH64_ABS64", "symbol", _absolute, _WHOLE_64),
    260: Relocation("R_AARCH64_PREL64", "symbol", _relative_64, _WHOLE_64),
    261: Relocation("R_AARCH64_PREL32", "symbol", _relative_32, _WHOLE_32),
    275: Relocation("R_AARCH64_ADR_PREL_PG_HI21", "symbol", _page, _ADR),
    277: Relocation("R_AARCH64_ADD_ABS_LO12_NC", "symbol", partial(_within_page, 0), _IMM12),
    278: Relocation("R_AARCH64_LDST8_ABS_LO12_NC", "symbol", partial(_within_page, 0), _IMM12),
    282: Relocation("R_AARCH64_JUMP26", "stub", _branch, _IMM26),
    283: Relocation("R_AARCH64_CALL26", "stub", _branch, _IMM26),
    284: Relocation("R_AARCH64_LDST16_ABS_LO12_NC", "symbol", partial(_within_page, 1), _IMM12),
    285: Relocation("R_AARCH64_LDST32_ABS_LO12_NC", "symbol", partial(_within_page, 2), _IMM12),
    286: Relocation("R_AARCH64_LDST64_ABS_LO12_NC", "symbol", partial(_within_page, 3), _IMM12),
    299: Relocation("R_AARCH64_LDST128_ABS_LO12_NC", "symbol", partial(_within_page, 4), _IMM12),
    311: Relocation("R_AARCH64_ADR_GOT_PAGE", "slot", _page, _ADR),
    312: Relocation("R_AARCH64_LD64_GOT_LO12_NC", "slot", partial(_within_page, 3), _IMM12),
}

INSTRUCTION_SETS = {
    # jmp *slot(%rip); ud2
    "x86_64": InstructionSet(_X86_64, bytes.fromhex("ff2500000000 0f0b"), ((2, 9, -4),)),
    # adrp x16, slot; ldr x16, [x16, :lo12:slot]; br x16; udf
    "aarch64": InstructionSet(
        _AARCH64, bytes.fromhex("10000090 100240f9 00021fd6 00000000"), ((0, 311, 0), (4, 312, 0))
    ),
}


def relocate(image: Array, base: int, kind: Relocation, offsets: Array, targets: Array) -> None:
    """Points the places at `offsets` in an image, which will lie at `base`, to their targets."""
    word = np.dtype("<i8" if kind.mask == _WHOLE_64 else "<u4")
    # One word starts at every byte, as x86-64 does not align them.
    words: Array = np.ndarray(image.size - word.itemsize + 1, word, image, strides=(1,))
    bits = kind.encode(targets, offsets + base)
    words[offsets] = words[offsets].astype(np.int64) & ~kind.mask | bits & kind.mask
