"""Reads the little that the runtime needs of 64-bit little-endian ELF files."""

import struct
from collections.abc import Iterator
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"
_MACHINES = {62: "x86_64", 183: "aarch64"}
_SECTION = struct.Struct("<4xI16xQQI20x")
"""A section's type, offset, size and linked section."""
_SYMBOL = struct.Struct("<IBxH16x")
"""A symbol's name, binding and type, and section."""
_SYMBOL_TABLE, _DYNAMIC = 2, 6
_SONAME = 14


def architecture_of(path: Path) -> str | None:
    """Returns a file's architecture, or None if it is missing or for no machine that we know."""
    try:
        with path.open("rb") as file:
            header = file.read(20)
    except OSError:
        return None
    is_elf = header.startswith(_MAGIC)
    return _MACHINES.get(int.from_bytes(header[18:], "little")) if is_elf else None


def global_symbols(image: bytes) -> Iterator[tuple[str, bool]]:
    """Yields each name that an object shares with others, and whether it defines it."""
    sections = _sections(image)
    for kind, offset, size, link in sections:
        if kind == _SYMBOL_TABLE:
            for name, info, section in _SYMBOL.iter_unpack(image[offset : offset + size]):
                if info >> 4:
                    first = sections[link][1] + name
                    yield image[first : image.index(0, first)].decode(), section != 0


def soname_of(path: Path) -> str | None:
    """Returns the name by which other code asks for a shared library, if the library states one."""
    image = path.read_bytes()
    sections = _sections(image)
    for kind, offset, size, link in sections:
        if kind == _DYNAMIC:
            for tag, name in struct.iter_unpack("<qQ", image[offset : offset + size]):
                if tag == _SONAME:
                    first = sections[link][1] + name
                    return image[first : image.index(0, first)].decode()
    return None


def _sections(image: bytes) -> list[tuple[int, ...]]:
    start, count = struct.unpack_from("<40xQ12xH", image)
    return list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
