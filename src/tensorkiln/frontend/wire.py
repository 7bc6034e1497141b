"""Parses a model without copying its weights.

Protobuf would copy each initialiser's `raw_data` on parsing and again on access, which takes
several times as long as the rest of an import. So those fields are first cut out of the bytes.
"""

from __future__ import annotations

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tensorkiln.base.protobuf import DELIMITED, fields
from tensorkiln.frontend.onnx_core import GraphProto, ModelProto, TensorProto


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
    for tag, start, content_start, end in fields(data):
        if tag == number << 3 | DELIMITED:
            contents.append(data[content_start:end])
        else:
            kept.append(data[start:end])
    message.MergeFromString(b"".join(kept))
    return contents
