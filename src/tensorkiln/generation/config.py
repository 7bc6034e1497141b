"""Reads what ONNX Runtime GenAI's config, or else transformers' two, say about a decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from tensorkiln.base.errors import ModelError
from tensorkiln.generation.files import GENAI_CONFIG, GENERATION_CONFIG, MODEL_CONFIG, read_json

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Whole = Annotated[int, msgspec.Meta(ge=0)]
_Temperature = Annotated[float, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


@dataclass(frozen=True)
class DecoderConfig:
    """Holds the settings that generation reads. None is for one that no file gives."""

    filename: str | None
    names: Mapping[str, str]
    """The graph's names for inputs and outputs, by GenAI's word for each. `%d` is a layer."""
    context: int | None
    head_size: int | None
    cache_heads: int | None
    stop: tuple[int, ...]
    samples: bool
    temperature: float
    top_k: int
    top_p: float


def read_config(files: Mapping[str, Path]) -> DecoderConfig:
    contents = {name: read_json(path) for name, path in files.items()}

    def first(kind: Any, *places: tuple[str, str]) -> Any:
        """Returns the first of these settings that is there, each as a file and a dotted key."""
        for name, key in places:
            value: Any = contents.get(name)
            try:
                for part in key.split("."):
                    value = (msgspec.convert(value, dict[str, Any] | None) or {}).get(part)
                if value is not None:
                    return msgspec.convert(value, kind, strict=False)
            except msgspec.ValidationError as error:
                raise ModelError(f"{files[name]} has a bad {key}: {error}.") from None
        return None

    def decoder(key: str) -> tuple[str, str]:
        return GENAI_CONFIG, f"model.decoder.{key}"

    def model(*keys: str) -> list[tuple[str, str]]:
        return [(MODEL_CONFIG, part + key) for part in ("", "text_config.") for key in keys]

    def search(kind: Any, key: str, default: float) -> Any:
        value = first(kind, (GENAI_CONFIG, f"search.{key}"), (GENERATION_CONFIG, key))
        return default if value is None else value

    filename = first(str, decoder("filename"))
    if filename and (filename.startswith("/") or ".." in PurePosixPath(filename).parts):
        raise ModelError(f"{files[GENAI_CONFIG]} names {filename!r}, which is outside its folder.")
    names = [first(dict[str, str | None], decoder(side)) or {} for side in ("inputs", "outputs")]
    heads = first(_Size, *model("num_attention_heads", "n_head"))
    width = first(_Size, *model("hidden_size", "n_embd"))
    head_size = first(_Size, decoder("head_size"), *model("head_dim"))
    cache_heads = first(_Size, decoder("num_key_value_heads"), *model("num_key_value_heads"))
    stop = first(
        int | list[int],
        (GENAI_CONFIG, "model.eos_token_id"),
        (GENERATION_CONFIG, "eos_token_id"),
        *model("eos_token_id"),
    )
    return DecoderConfig(
        filename=filename,
        names={word: name for side in names for word, name in side.items() if name},
        context=first(
            _Size,
            (GENAI_CONFIG, "model.context_length"),
            *model("max_position_embeddings", "n_positions"),
        ),
        head_size=head_size or (width // heads if width and heads else None),
        cache_heads=cache_heads or heads,
        stop=(stop,) if isinstance(stop, int) else tuple(stop or ()),
        samples=search(bool, "do_sample", False),
        temperature=search(_Temperature, "temperature", 1.0),
        top_k=search(_Whole, "top_k", 0),
        top_p=search(_Share, "top_p", 1.0),
    )
