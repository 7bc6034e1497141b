"""Walks protobuf's wire format, for readers that must not copy a message or import `onnx`."""

from collections.abc import Iterator

VARINT, DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's tag, and where the field starts, its content starts, and both end."""
    end = 0
    while (start := end) < len(data):
        tag, content_start = varint(data, start)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (VARINT, DELIMITED, *_FIXED_BYTES):
            raise ValueError(f"there is no field at byte {start}")
        if kind == VARINT:
            _, end = varint(data, content_start)
        elif kind == DELIMITED:
            length, content_start = varint(data, content_start)
            end = content_start + length
        else:
            end = content_start + _FIXED_BYTES[kind]
        if end > len(data):
            raise ValueError(f"the field at byte {start} is cut short")
        yield tag, start, content_start, end


def varint(data: memoryview, start: int) -> tuple[int, int]:
    """Reads a varint, and returns the number and where it ends."""
    value = 0
    for position, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, start + position + 1
    raise ValueError(f"the number at byte {start} does not end")
