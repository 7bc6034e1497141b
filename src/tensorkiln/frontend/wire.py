"""Parses a model without copying its weights.

Protobuf would copy each initialiser's `raw_data` on parsing and again on access, which takes
several times as long as the rest of an import. So those fields are first cut out of the bytes.
"""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse_model(data: memoryview) -> tuple[ModelProto, list[memoryview | None]]:
    """Returns the model, and the `raw_data` that was taken out of each initialiser.

    Raises `ValueError` if the data is not such a message.
    """
    model, weights = ModelProto(), []
    try:
        for graph in _merge_except(model, data, ModelProto.GRAPH_FIELD_NUMBER):
            for tensor in _merge_except(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                raw = _merge_except(
                    model.graph.initializer.add(), tensor, TensorProto.RAW_DATA_FIELD_NUMBER
                )
                weights.append(raw[-1] if raw else None)
    except DecodeError as error:
        raise ValueError(error) from None
    return model, weights


def _merge_except(
    message: ModelProto | GraphProto | TensorProto, data: memoryview, number: int
) -> list[memoryview]:
    """Parses `data` into `message`, but returns the contents of the fields with this number."""
    kept, contents = [], []
    for tag, start, content_start, end in _fields(data):
        if tag == number << 3 | _DELIMITED:
            contents.append(data[content_start:end])
        else:
            kept.append(data[start:end])
    message.MergeFromString(b"".join(kept))
    return contents


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's tag, and where the field starts, its content starts, and both end."""
    end = 0
    while (start := end) < len(data):
        tag, content_start = _varint(data, start)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError(f"there is no field at byte {start}")
        if kind == _VARINT:
            _, end = _varint(data, content_start)
        elif kind == _DELIMITED:
            length, content_start = _varint(data, content_start)
            end = content_start + length
        else:
            end = content_start + _FIXED_BYTES[kind]
        if end > len(data):
            raise ValueError(f"the field at byte {start} is cut short")
        yield tag, start, content_start, end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Reads a varint, and returns the number and where it ends."""
    value = 0
    for position, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, start + position + 1
    raise ValueError(f"the number at byte {start} does not end")
