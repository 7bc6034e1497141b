"""Emits scalar, contiguous, masked and scattered loads and stores."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorkiln.base.dtypes import BOOL, DType
from tensorkiln.codegen.llvm.writer import (
    Register,
    Writer,
    literal,
    mangled,
    memory_type,
    vector_of,
)


class Access(NamedTuple):
    """Describes the element or elements that one load or store touches."""

    dtype: DType
    pointer: Register
    """A vector of pointers, if the lanes are not adjacent."""
    lanes: int = 0
    mask: Register | None = None
    spare_lanes: Literal["forbidden", "readable", "private"] = "forbidden"
    """What may be done to the memory under lanes that the mask turns off. Private memory can be
    written back as it was, which leaves a register tile free of masked instructions."""
    alignment: int = 0
    """If it is less than an element's size."""

    @property
    def _align(self) -> str:
        return f"align {self.alignment or self.dtype.size}"

    def load(self, w: Writer) -> Register:
        value = self._load_bits(w)
        if self.dtype is BOOL:
            return w.compare("icmp ne", value, literal("i8", 0, value.lanes))
        return value

    def operand(self, w: Writer) -> Register:
        """Loads it for arithmetic, with zeros in any float lanes that the mask turns off.

        What lies there may be subnormal, which would slow every multiplication many times over.
        """
        value = self.load(w)
        if self.mask and self.spare_lanes != "forbidden" and self.dtype.is_float:
            return w.select(self.mask, value, literal(value.element, 0, value.lanes))
        return value

    def _load_bits(self, w: Writer) -> Register:
        element, lanes = memory_type(self.dtype), self.lanes
        if not self.pointer.lanes and (self.mask is None or self.spare_lanes != "forbidden"):
            type = vector_of(element, lanes)
            return w.value(element, lanes, f"load {type}, {self.pointer}, {self._align}")
        zeros = literal(element, 0, lanes)
        return self._masked(w, "gather" if self.pointer.lanes else "load", zeros)

    def store(self, w: Writer, value: Register) -> None:
        if self.dtype is BOOL:
            value = w.convert("zext", value, "i8")
        value = w.splat(value, self.lanes)
        if self.pointer.lanes or (self.mask and self.spare_lanes != "private"):
            self._masked(w, "scatter" if self.pointer.lanes else "store", value)
            return
        if self.mask:
            value = w.select(self.mask, value, self._load_bits(w))
        w.do(f"store {value}, {self.pointer}, {self._align}")

    def _masked(self, w: Writer, kind: str, data: Register) -> Register:
        name = f"llvm.masked.{kind}.{mangled(data)}.{mangled(self.pointer)}"
        mask = self.mask or literal("i1", 1, self.lanes)
        pointer = self.pointer._replace(name=f"{self._align} {self.pointer.name}")
        if kind in ("load", "gather"):
            return w.call(data.element, name, pointer, mask, data, lanes=self.lanes)
        return w.call("void", name, data, pointer, mask)
