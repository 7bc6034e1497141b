"""Finds a decoder's model, config and tokenizer, on disk or on the hub, and reads their text."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.text import quote_all
from tensorkiln.hub import HubRepository, is_on_hub

PACKAGE = "model.tkm"
GENAI_CONFIG = "genai_config.json"
GENERATION_CONFIG = "generation_config.json"
MODEL_CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"

_CONFIG_FILES = (GENAI_CONFIG, GENERATION_CONFIG, MODEL_CONFIG)
_TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE)
_USUAL_MODELS = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
)


class DecoderFiles:
    """Knows where a decoder's files are. Each is looked for, or downloaded, when first needed."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"A decoder is given as a path, not as {type(source).__name__}.")
        self.source = os.fspath(source)
        self._hub = HubRepository(self.source) if is_on_hub(source) else None
        if self._hub:
            path = self._hub.path
            is_file = path.suffix in (".onnx", ".tkm")
        elif os.path.exists(source):  # noqa: PTH110 (to Path, the empty name is this folder)
            # Links stay as they are, as in the hub's cache they lead away from the other files.
            path = PurePosixPath(os.path.abspath(source))  # noqa: PTH100
            is_file = not Path(path).is_dir()
        else:
            raise ModelError(f"There is no file or folder {self.source!r}.")
        self._named = path if is_file else None
        self._folder = path.parent if is_file else path

    @cached_property
    def configs(self) -> dict[str, Path]:
        """Gives the config files that there are, by name."""
        return next(filter(None, (self._found(x, _CONFIG_FILES) for x in self._homes())), {})

    @cached_property
    def tokenizer(self) -> dict[str, Path]:
        """Gives the tokenizer's files by name, or none if the main one is missing."""
        homes = (x for x in self._homes() if self._find(x / TOKENIZER))
        return next((self._found(x, _TOKENIZER_FILES) for x in homes), {})

    def model(self, configured: str | None, must_compile: bool) -> Path:
        """Returns the file to run. `configured` is the name that the config gives it.

        A package on the hub is taken only by name, as it holds native code.
        """
        file = self._named or self._onnx_file(configured)
        if self._hub and file:
            return self._hub.model(file)
        if not (self._hub or self._named or (must_compile and file)):
            file = self._package_for(file) or file
        if file:
            return Path(file)
        models = [] if self._hub else [*self._all(".onnx"), *self._all(".tkm")]
        if models:
            names = quote_all(x.name for x in models)
            raise ModelError(f"{self.source} has several models: {names}. Name one of the files.")
        raise ModelError(f"{self.source} has no model.onnx. Name the file of an ONNX decoder.")

    def copy_to(self, folder: Path) -> None:
        """Copies the config and the tokenizer, but never in among those of another model."""
        files = self.configs | self.tokenizer
        absent = (x for x in (*_CONFIG_FILES, *_TOKENIZER_FILES) if x not in files)
        if foreign := [name for name in absent if (folder / name).exists()]:
            raise ModelError(
                f"{folder} has {quote_all(foreign)}, which would be read as this model's. "
                "Save it in another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, path in files.items():
            if (folder / name).resolve() != path.resolve():
                with atomic_write(folder / name) as copy:
                    copy.write(path.read_bytes())

    def _onnx_file(self, configured: str | None) -> PurePosixPath | None:
        names = (configured, *_USUAL_MODELS) if configured else _USUAL_MODELS
        usual = (self._folder / x for x in dict.fromkeys(names) if self._find(self._folder / x))
        return next(usual, None) or self._only(".onnx")

    def _package_for(self, onnx: PurePosixPath | None) -> PurePosixPath | None:
        package = self._folder / PACKAGE
        if not self._find(package):
            return None if onnx else self._only(".tkm")
        if onnx and Path(onnx).stat().st_mtime > Path(package).stat().st_mtime:
            warnings.warn(
                f"{package} is older than {onnx.name}. Name that file to compile it again.",
                stacklevel=2,
            )
        return package

    def _only(self, suffix: str) -> PurePosixPath | None:
        found = [] if self._hub else self._all(suffix)
        return found[0] if len(found) == 1 else None

    def _all(self, suffix: str) -> list[PurePosixPath]:
        folder = Path(self._folder)
        paths = sorted(folder.glob(f"*{suffix}")) or sorted(folder.glob(f"onnx/*{suffix}"))
        return [PurePosixPath(path) for path in paths]

    def _homes(self) -> Iterator[PurePosixPath]:
        yield self._folder
        if self._folder.parent != self._folder:
            yield self._folder.parent

    def _found(self, folder: PurePosixPath, names: Sequence[str]) -> dict[str, Path]:
        return {name: path for name in names if (path := self._find(folder / name))}

    def _find(self, file: PurePosixPath) -> Path | None:
        if self._hub:
            return self._hub.find(file)
        return Path(file) if Path(file).is_file() else None


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise ModelError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def read_json(path: Path | None) -> dict[str, Any]:
    """Reads a file that holds one object. An absent file says nothing."""
    try:
        content = json.loads(read_text(path)) if path else {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content
