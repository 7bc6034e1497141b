"""Turns a prompt into token ids, and token ids into a stream of text."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.base.errors import InputError, ModelError, TensorkilnError
from tensorkiln.generation.files import (
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    DecoderFiles,
    read_json,
    read_text,
)

if TYPE_CHECKING:
    from tensorkiln.generation.chat import ChatTemplate

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_INCOMPLETE = "\ufffd"
"""What decoding gives for bytes that are not yet a character."""


class TextCodec:
    """Holds a decoder's tokenizer and chat template."""

    def __init__(self, files: DecoderFiles) -> None:
        if not files.tokenizer:
            raise ModelError(
                f"Text needs the model's {TOKENIZER}, which is neither with {files.source} nor "
                "one folder up."
            )
        if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
            raise TensorkilnError(
                "Text needs tokenizers and jinja2. Install Tensorkiln with its `generate` extra."
            )
        from tokenizers import Tokenizer

        self._files = files.tokenizer
        description = read_text(self._files[TOKENIZER])
        try:
            self._tokenizer = Tokenizer.from_str(description)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{self._files[TOKENIZER]} is not a tokenizer: {error}.") from None
        # A file keeps these from training, and they would change a prompt without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = read_json(self._files.get(TOKENIZER_CONFIG))
        self._special = _special_tokens(read_json(self._files.get(SPECIAL_TOKENS)))
        self._special |= _special_tokens(self._settings)

    @property
    def end_of_text(self) -> tuple[int, ...]:
        """Gives the tokenizer's own stop token, for a model whose config has none."""
        token = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return () if token is None else (token,)

    def encode(self, prompt: Prompt, chat: bool) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids, and those of them whose text the answer continues."""
        if isinstance(prompt, str | list | tuple) and not prompt:
            raise InputError("The prompt is empty.")
        if isinstance(prompt, str) and not (chat and self._template):
            ids = self._ids(prompt, add_special_tokens=True)
            return ids, ids
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
            raise InputError("A prompt is text, or a list of dicts with a role and a content.")
        if not (chat and self._template):
            reason = "the model has none" if chat else "it is turned off"
            raise InputError(f"Messages need a chat template, and {reason}. Give plain text.")
        # The template writes its own special tokens.
        return self._ids(self._template.render(messages), add_special_tokens=False), []

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """Yields the text of the tokens in whole characters, as it follows the text of `before`.

        The library's `DecodeStream` raises on bytes that are no text, which a model may well give.
        """
        # A token's text depends on those before it, so the last piece is decoded again.
        window, read = list(before), len(before)
        text = shown = self._tokenizer.decode(window)
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if len(text) > len(shown) and not text.endswith(_INCOMPLETE):
                yield text[len(shown) :]
                window = window[read:]
                read, text = len(window), (shown := self._tokenizer.decode(window))
        if rest := text[len(shown) :].rstrip(_INCOMPLETE):
            yield rest

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode text.") from None
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"The tokenizer cannot encode the prompt: {error}.") from None

    @cached_property
    def _template(self) -> ChatTemplate | None:
        from tensorkiln.generation.chat import ChatTemplate

        if path := self._files.get(CHAT_TEMPLATE):
            return ChatTemplate(read_text(path), path, self._special)
        if not (source := self._settings.get("chat_template")):
            return None
        path = self._files[TOKENIZER_CONFIG]
        if isinstance(source, list):
            usual = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
            source = next(usual, {}).get("template")
        if not isinstance(source, str):
            raise ModelError(f"The chat_template in {path} is no text, and has no default.")
        return ChatTemplate(source, path, self._special)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns `bos_token` and the like. Older files give each as an object."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and ("content" in message or "tool_calls" in message)
    )
