"""Reads what a model declares about itself, as ONNX Runtime describes it.

A compiled model keeps less than this, and a model that is refused must be described too. The few
fields are read from the bytes by their numbers in `onnx.proto`, as importing `onnx` is slow.
"""

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tensorkiln.base.protobuf import DELIMITED, VARINT, fields, varint
from tensorkiln.onnxruntime.element_types import code_of, type_name
from tensorkiln.onnxruntime.errors import InvalidProtobuf, NoSuchFile
from tensorkiln.runtime.manifest import TensorSpec


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or output. An open size is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class DeclaredValue:
    name: str
    type: str
    element_code: int = 0
    shape: tuple[int | str | None, ...] | None = None
    """None unless it is a tensor, or an optional one, of a declared rank."""
    denotations: tuple[str, ...] = ()

    def as_node_arg(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape or ()))

    def with_sizes(self, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> Self:
        """Returns the value with numbers for the open dimensions that the overrides reach."""
        if self.shape is None:
            return self
        sizes = (
            size
            if isinstance(size, int)
            else by_denotation.get(mark, by_name.get(size or "", size))
            for size, mark in zip(self.shape, self.denotations, strict=True)
        )
        return replace(self, shape=tuple(sizes))


@dataclass(frozen=True)
class ModelDescription:
    inputs: tuple[DeclaredValue, ...]
    initialised: tuple[DeclaredValue, ...]
    """The inputs that have an initialiser."""
    outputs: tuple[DeclaredValue, ...]
    metadata: ModelMetadata


def describe(source: Path | bytes) -> ModelDescription:
    if isinstance(source, bytes):
        return _describe(memoryview(source), "The data")
    try:
        with source.open("rb") as file:
            is_empty = not source.stat().st_size
            data = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise NoSuchFile(f"Cannot read {str(source)!r}: {error.strerror}.") from None
    return _describe(memoryview(data), repr(str(source)))


def with_inferred(
    output: DeclaredValue, compiled: TensorSpec, inputs: Sequence[DeclaredValue]
) -> DeclaredValue:
    """Completes an output's declaration with what compiling showed."""
    if compiled.kind != "tensor":
        return output
    if not output.element_code:
        output = replace(output, type=f"tensor({type_name(code_of(compiled.dtype))})")
    if compiled.shape == ("...",):
        return output
    declared = output.shape
    if declared is None or len(declared) != len(compiled.shape):
        declared = (None,) * len(compiled.shape)
    names = {size for x in inputs for size in x.shape or ()}
    sizes = (
        found if isinstance(found, int) or (size is None and found in names) else size
        for size, found in zip(declared, compiled.shape, strict=True)
    )
    return replace(output, shape=tuple(sizes))


class _WireMessage:
    """Gives a message's fields by number. An absent field has protobuf's default."""

    def __init__(self, *parts: memoryview) -> None:
        self._numbers: dict[int, int] = {}
        self._contents: dict[int, list[memoryview]] = {}
        for data in parts:
            for tag, _, start, end in fields(data):
                if tag & 7 == DELIMITED:
                    self._contents.setdefault(tag >> 3, []).append(data[start:end])
                elif tag & 7 == VARINT:
                    self._numbers[tag >> 3] = varint(data, start)[0]

    def has(self, number: int) -> bool:
        return number in self._contents or number in self._numbers

    def integer(self, number: int) -> int:
        value = self._numbers.get(number, 0)
        return value - (value >> 63 << 64)

    def text(self, number: int) -> str:
        return str(self._contents.get(number, [b""])[-1], "utf-8", "backslashreplace")

    def message(self, number: int) -> "_WireMessage":
        return _WireMessage(*self._contents.get(number, ()))

    def messages(self, number: int) -> list["_WireMessage"]:
        return [_WireMessage(data) for data in self._contents.get(number, ())]


def _describe(data: memoryview, subject: str) -> ModelDescription:
    try:
        model = _WireMessage(data)
        if not model.has(7):
            raise ValueError("it has no graph")
        return _description_of(model, model.message(7))
    except (ValueError, RecursionError) as error:
        raise InvalidProtobuf(f"{subject} is not an ONNX model, or is damaged: {error}.") from None


def _description_of(model: _WireMessage, graph: _WireMessage) -> ModelDescription:
    initialisers = graph.messages(5) + [sparse.message(1) for sparse in graph.messages(15)]
    stored = {tensor.text(8) for tensor in initialisers}
    inputs, outputs = (
        [_value_of(info.text(1), info.message(2)) for info in graph.messages(number)]
        for number in (11, 12)
    )
    metadata = ModelMetadata(
        producer_name=model.text(2),
        graph_name=graph.text(2),
        domain=model.text(4),
        description=model.text(6),
        graph_description=graph.text(10),
        version=model.integer(5) if model.has(5) else (1 << 63) - 1,
        custom_metadata_map={entry.text(1): entry.text(2) for entry in model.messages(14)},
    )
    return ModelDescription(
        tuple(x for x in inputs if x.name not in stored),
        tuple(x for x in inputs if x.name in stored),
        tuple(outputs),
        metadata,
    )


def _value_of(name: str, type: _WireMessage) -> DeclaredValue:
    if type.has(4):
        held = _value_of(name, type.message(4).message(1))
        return DeclaredValue(name, f"seq({held.type})", held.element_code)
    if type.has(9):
        held = _value_of(name, type.message(9).message(1))
        return replace(held, type=f"optional({held.type})")
    if type.has(5):
        key, held = type.message(5).integer(1), _value_of(name, type.message(5).message(2))
        return DeclaredValue(name, f"map({type_name(key)},{held.type})")
    kind, tensor = (
        ("sparse_tensor", type.message(8)) if type.has(8) else ("tensor", type.message(1))
    )
    value = DeclaredValue(name, f"{kind}({type_name(tensor.integer(1))})", tensor.integer(1))
    if not tensor.has(2):
        return value
    dimensions = tensor.message(2).messages(1)
    sizes = (
        x.integer(1) if x.has(1) and x.integer(1) >= 0 else x.text(2) or None for x in dimensions
    )
    return replace(value, shape=tuple(sizes), denotations=tuple(x.text(3) for x in dimensions))
