"""Links relocatable ELF objects into one image, which can then be placed at any address.

An image has three segments, each on its own pages: code, constants and variables. A call to an
imported function goes through a stub among the code, which reads a slot among the constants.
Symbols and relocations are handled as arrays, since a model has tens of thousands.
"""

import mmap
import struct
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.runtime import elf
from tensorkiln.runtime.relocations import INSTRUCTION_SETS, relocate

CODE, CONSTANTS, VARIABLES = range(3)
_UNLOADED, _ABSOLUTE, _IMPORTED = range(3, 6)
"""Where else a symbol may be."""

_CODE_ALIGNMENT = 64
"""With each object on a cache line, a kernel's speed does not depend on those before it."""
_SLOT_BYTES = 8
_SYMBOL = np.dtype(
    [
        *(("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2")),
        *(("value", "<i8"), ("size", "<u8")),
    ]
)
_RELOCATION = np.dtype([("offset", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


class LinkError(Exception):
    """Reports, as the end of a sentence, why objects cannot be linked."""


class Image:
    """Lays objects out, and binds their symbols to each other."""

    def __init__(
        self, objects: Sequence[bytes], architecture: str, page_bytes: int = mmap.PAGESIZE
    ) -> None:
        self._architecture, self._instructions = architecture, INSTRUCTION_SETS[architecture]
        self._page_bytes = page_bytes
        self._sizes = [0, 0, 0]
        self._contents: list[tuple[int, int, bytes]] = []
        """The segment, offset and bytes of each piece that is not zeros."""
        try:
            self._read(objects)
            self._bind()
        except (struct.error, ValueError, IndexError, OverflowError):
            raise LinkError("an object is malformed") from None
        self._add_stubs_and_slots()
        self.segments: list[range] = []
        """The offsets that `CODE`, `CONSTANTS` and `VARIABLES` take."""
        self.size = 0
        for size in self._sizes:
            self.segments.append(range(self.size, self.size + size + -size % page_bytes))
            self.size = self.segments[-1].stop

    def offset_of(self, name: str) -> int | None:
        """Returns where in the image a global symbol is, or None if no object defines it."""
        symbol = self._globals.get(name)
        if symbol is None or self._homes[symbol] > VARIABLES:
            return None
        return int(self.segments[self._homes[symbol]].start + self._values[symbol])

    def write(self, memory: Array, base: int, find: Callable[[str], int | None]) -> None:
        """Fills zeroed bytes with the image, for `base`. `find` gives each import's address."""
        starts = [segment.start for segment in self.segments]
        view = memory.data
        for segment, offset, content in self._contents:
            view[starts[segment] + offset : starts[segment] + offset + len(content)] = content

        addresses = np.array([base + x for x in starts] + [0, 0, 0])[self._homes] + self._values
        for symbol in self._imports:
            address = find(self._names[symbol])
            if address is None and symbol in self._required:
                raise LinkError(f"nothing defines the symbol {self._names[symbol]!r}")
            addresses[symbol] = address or 0
        reached = {"symbol": addresses, "stub": addresses.copy(), "slot": np.zeros_like(addresses)}
        reached["stub"][self._imports] = base + starts[CODE] + self._stubs
        slots = starts[CONSTANTS] + self._slots
        reached["slot"][self._slotted] = base + slots
        memory.view("<i8")[slots // _SLOT_BYTES] = addresses[self._slotted]

        segments, offsets, types, symbols, addends = self._relocations
        offsets = offsets + np.array(starts)[segments]
        for number, kind in self._instructions.relocations.items():
            if (chosen := types == number).any():
                targets = reached[kind.reaches][symbols[chosen]] + addends[chosen]
                try:
                    relocate(memory, base, kind, offsets[chosen], targets)
                except OverflowError as error:
                    raise LinkError(f"it has a relocation {kind.name}, and {error}") from None

    def _reserve(self, segment: int, size: int, alignment: int) -> int:
        offset = self._sizes[segment] + -self._sizes[segment] % max(alignment, 1)
        self._sizes[segment] = offset + size
        return offset

    def _place(self, section: elf.Section, image: bytes) -> tuple[int, int]:
        """Gives a section its segment, and its offset there."""
        if not section.flags & elf.ALLOCATED:
            return _UNLOADED, 0
        if section.flags & elf.THREAD_LOCAL or section.type in elf.CONSTRUCTOR_TYPES:
            raise LinkError("it has thread-local variables or constructors, which are not offered")
        if section.alignment > self._page_bytes:
            raise LinkError(f"a section asks for an alignment of {section.alignment} bytes")
        if section.flags & elf.EXECUTABLE:
            segment, alignment = CODE, max(section.alignment, _CODE_ALIGNMENT)
        else:
            segment = VARIABLES if section.flags & elf.WRITABLE else CONSTANTS
            alignment = section.alignment
        offset = self._reserve(segment, section.size, alignment)
        if section.type != elf.ZEROS:
            self._contents.append((segment, offset, section.content(image)))
        return segment, offset

    def _read(self, objects: Sequence[bytes]) -> None:
        """Places every section, and numbers the symbols and relocations of all objects as one."""
        places = [(_IMPORTED, 0), (_ABSOLUTE, 0)]
        symbols, symbol_tables, texts = bytearray(), [], bytearray()
        relocations, relocation_tables = bytearray(), []
        for image in objects:
            if not elf.is_object_for(image, self._architecture):
                raise LinkError(f"an object is not relocatable ELF for {self._architecture}")
            sections, first_section = elf.sections_of(image), len(places)
            first_symbol = len(symbols) // _SYMBOL.itemsize
            places += (self._place(section, image) for section in sections)
            for section in sections:
                if section.type == elf.SYMBOL_TABLE:
                    count = section.size // _SYMBOL.itemsize
                    symbol_tables.append((count, first_section, len(texts)))
                    symbols += section.content(image)
                    texts += sections[section.link].content(image)
                elif section.type == elf.RELOCATIONS_WITHOUT_ADDENDS:
                    raise LinkError("it has relocations without addends, which are not offered")
                elif section.type == elf.RELOCATIONS:
                    segment, offset = places[first_section + section.info]
                    if segment != _UNLOADED:
                        count = section.size // _RELOCATION.itemsize
                        size = sections[section.info].size
                        relocation_tables.append((count, segment, offset, size, first_symbol))
                        relocations += section.content(image)
        self._read_symbols(np.frombuffer(symbols, _SYMBOL), symbol_tables, places, bytes(texts))

        entries = np.frombuffer(relocations, _RELOCATION)
        segments, starts, sizes, first_symbols = _for_each_entry(relocation_tables, 4)
        if ((entries["offset"] < 0) | (entries["offset"] + 4 > sizes)).any():
            raise ValueError("a relocation is outside its section")
        offsets, symbol_numbers = starts + entries["offset"], first_symbols + entries["symbol"]
        self._relocations: Array = np.stack(
            [segments, offsets, entries["type"], symbol_numbers, entries["addend"]]
        )

    def _read_symbols(
        self,
        symbols: Array,
        tables: Sequence[Sequence[int]],
        places: Sequence[tuple[int, int]],
        texts: bytes,
    ) -> None:
        first_sections, first_texts = _for_each_entry(tables, 2)
        own = symbols["section"]
        if (own == elf.COMMON).any() or (symbols["info"] & 15 == elf.INDIRECT_FUNCTION).any():
            raise LinkError("it has common or indirect symbols, which are not offered")
        sections = first_sections + own
        sections[own == elf.UNDEFINED], sections[own == elf.ABSOLUTE] = 0, 1
        self._homes, starts = np.array(places)[sections].T
        self._values = starts + symbols["value"]
        self._bindings = symbols["info"] >> 4
        shared = np.flatnonzero(self._bindings != elf.LOCAL)
        firsts = (first_texts + symbols["name"])[shared].tolist()
        names = (elf.text_at(texts, first) for first in firsts)
        self._names: dict[int, str] = dict(zip(shared.tolist(), names, strict=True))

    def _bind(self) -> None:
        """Makes every relocation refer to the one symbol that stands for its name."""
        is_weak = self._bindings == elf.WEAK
        strengths = np.where(self._homes == _IMPORTED, 0, 2 - is_weak).tolist()
        self._globals: dict[str, int] = {}
        for symbol, name in self._names.items():
            other = self._globals.setdefault(name, symbol)
            if strengths[symbol] > strengths[other]:
                self._globals[name] = symbol
            elif strengths[symbol] == 2 and other != symbol:
                raise LinkError(f"the symbol {name!r} is defined twice")
        bound = np.arange(len(self._homes))
        bound[list(self._names)] = [self._globals[name] for name in self._names.values()]

        _, _, types, symbols, _ = self._relocations
        if unknown := set(types.tolist()) - self._instructions.relocations.keys():
            raise LinkError(f"the {self._architecture} relocation type {min(unknown)} is not known")
        self._required = set(bound[symbols[~is_weak[symbols]]].tolist())
        symbols[:] = bound[symbols]
        homes = self._homes[symbols]
        self._imports = sorted(set(symbols[homes == _IMPORTED].tolist()))
        if (homes == _UNLOADED).any() or not self._names.keys() >= set(self._imports):
            raise ValueError("a relocation refers to nothing")

    def _add_stubs_and_slots(self) -> None:
        stub, count = self._instructions.stub, len(self._imports)
        first = self._reserve(CODE, len(stub) * count, _CODE_ALIGNMENT)
        self._contents.append((CODE, first, stub * count))
        self._stubs = first + len(stub) * np.arange(count)
        added = [
            (CODE, start + offset, number, symbol, addend)
            for start, symbol in zip(self._stubs.tolist(), self._imports, strict=True)
            for offset, number, addend in self._instructions.stub_relocations
        ]
        self._relocations = np.hstack([self._relocations, np.array(added, int).reshape(-1, 5).T])

        _, _, types, symbols, _ = self._relocations
        slotted: set[int] = set()
        for number, kind in self._instructions.relocations.items():
            slotted.update(symbols[types == number].tolist() if kind.reaches == "slot" else ())
        self._slotted = sorted(slotted)
        first = self._reserve(CONSTANTS, _SLOT_BYTES * len(slotted), _SLOT_BYTES)
        self._slots = first + _SLOT_BYTES * np.arange(len(slotted))


def _for_each_entry(tables: Sequence[Sequence[int]], facts: int) -> Array:
    """From each table's count of entries and its facts, returns a row of each fact by entry."""
    columns = np.array(tables, np.int64).reshape(-1, 1 + facts).T
    return np.repeat(columns[1:], columns[0], axis=1)
