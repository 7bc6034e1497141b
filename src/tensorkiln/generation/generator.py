"""Defines `tensorkiln.Generator`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorkiln.base.errors import PackageError
from tensorkiln.base.target import Target
from tensorkiln.generation.config import read_config
from tensorkiln.generation.decoder import GenerationRecord, open_decoder
from tensorkiln.generation.files import PACKAGE, DecoderFiles
from tensorkiln.generation.request import MAX_NEW_TOKENS, GenerationRequest
from tensorkiln.generation.sampling import TokenSampler
from tensorkiln.generation.text import Prompt, TextCodec


class Generator:
    """Generates tokens or text with a decoder. Generations are independent, also across threads."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: str | Mapping[str, Any] | Target = "llvm",
        *,
        threads: int | None = None,
        database: str | os.PathLike[str] | None = None,
    ) -> None:
        """Compiles a decoder, or loads its package, which holds native code and must be trusted.

        Args:
            path: A folder, an ONNX file or a package, with the config and the tokenizer beside it
                or one folder up. It may be `hf://OWNER/REPO`, with a folder or a file after it.
            target, threads, database: As for `compile`.

        Raises:
            TensorkilnError: The model is no decoder, or a file is missing or broken.
        """
        self._files = DecoderFiles(path)
        self._config = read_config(self._files.configs)
        self._decoder = open_decoder(self._files, self._config, target, threads, database)

    def tokens(
        self,
        ids: Iterable[int],
        max_new_tokens: int | None = MAX_NEW_TOKENS,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Returns an iterator over the tokens that follow `ids`, up to the end of the context.

        Args:
            max_new_tokens: The most tokens to give. None is no limit.
            temperature: 0 takes the likeliest token. None is the model's own, as for the others.
            top_k: Draws only among this many of the likeliest tokens. 0 is no limit.
            top_p: Draws only among the likeliest tokens that add up to this probability.
            seed: Makes the draws repeatable.
            stop: The ids that end the answer, and are left out of it.
        """
        sampler = TokenSampler(self._config, temperature, top_k, top_p, seed)
        request = GenerationRequest(self._config, ids, max_new_tokens, sampler, stop)
        return self._decoder.generate(request, GenerationRecord([]))

    def text(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = MAX_NEW_TOKENS,
        *,
        chat: bool = True,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[str]:
        """Returns an iterator over the pieces of the answer, each of whole characters.

        Args:
            prompt: What the user says, or a list of messages, each with a `role` and a `content`.
            chat: Applies the chat template, if there is one. Otherwise the text is continued.

        The others are as for `tokens`.
        """
        ids, continued = self._codec.encode(prompt, chat)
        if stop is None:
            stop = self._config.stop or self._codec.end_of_text
        tokens = self.tokens(
            ids,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
        )
        return self._codec.pieces(tokens, continued)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the package, the config and the tokenizer, which then start with no compile."""
        if not isinstance(folder, str | os.PathLike):
            raise PackageError(f"A folder is given as a path, not as {type(folder).__name__}.")
        try:
            self._files.copy_to(Path(folder))
        except OSError as error:
            raise PackageError(f"Cannot save into {folder}: {error}.") from None
        self._decoder.model.save(Path(folder, PACKAGE))

    @cached_property
    def _codec(self) -> TextCodec:
        return TextCodec(self._files)

    def __repr__(self) -> str:
        return f"<tensorkiln.Generator from {self._files.source!r}>"
