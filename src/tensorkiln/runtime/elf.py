"""Reads the little that the runtime needs of 64-bit little-endian ELF files."""

import struct
from pathlib import Path
from typing import NamedTuple

SYMBOL_TABLE, RELOCATIONS, _DYNAMIC, ZEROS, RELOCATIONS_WITHOUT_ADDENDS = 2, 4, 6, 8, 9
CONSTRUCTOR_TYPES = (14, 15, 16)
"""Types of section."""
WRITABLE, ALLOCATED, EXECUTABLE, THREAD_LOCAL = 1, 2, 4, 0x400
"""Flags of a section."""
UNDEFINED, ABSOLUTE, COMMON = 0, 0xFFF1, 0xFFF2
"""What a symbol may have in place of a section."""
LOCAL, WEAK = 0, 2
"""Bindings of a symbol."""
INDIRECT_FUNCTION = 10

_MAGIC = b"\x7fELF\x02\x01"
_MACHINES = {62: "x86_64", 183: "aarch64"}
_RELOCATABLE = b"\x01\x00"
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SONAME = 14


class Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    def content(self, image: bytes) -> bytes:
        if self.offset + self.size > len(image):
            raise ValueError("a section runs past the end of its file")
        return image[self.offset : self.offset + self.size]


def architecture_of(path: Path) -> str | None:
    """Returns a file's architecture, or None if it is missing or for no machine that we know."""
    try:
        with path.open("rb") as file:
            return _architecture_in(file.read(20))
    except OSError:
        return None


def is_object_for(image: bytes, architecture: str) -> bool:
    return image[16:18] == _RELOCATABLE and _architecture_in(image) == architecture


def _architecture_in(header: bytes) -> str | None:
    is_elf = header.startswith(_MAGIC)
    return _MACHINES.get(int.from_bytes(header[18:20], "little")) if is_elf else None


def soname_of(path: Path) -> str | None:
    """Returns the name by which other code asks for a shared library, if the library states one."""
    image = path.read_bytes()
    sections = sections_of(image)
    for section in sections:
        if section.type == _DYNAMIC:
            for tag, name in struct.iter_unpack("<qQ", section.content(image)):
                if tag == _SONAME:
                    return text_at(image, sections[section.link].offset + name)
    return None


def sections_of(image: bytes) -> list[Section]:
    start, count = struct.unpack_from("<40xQ12xH", image)
    headers = _SECTION.iter_unpack(image[start : start + count * _SECTION.size])
    return list(map(Section._make, headers))


def text_at(image: bytes, first: int) -> str:
    return image[first : image.index(0, first)].decode()
