"""Checks what one generation is asked for, which needs no compiled model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorkiln.base.errors import InputError
from tensorkiln.generation.config import DecoderConfig
from tensorkiln.generation.sampling import TokenSampler, check_count, is_whole

MAX_NEW_TOKENS = 512
"""The default, as a base model, or one that repeats itself, never gives a stop token."""


class GenerationRequest:
    """Holds a prompt, and how to continue it."""

    def __init__(
        self,
        config: DecoderConfig,
        ids: Iterable[int],
        max_new_tokens: int | None,
        sampler: TokenSampler,
        stop: Iterable[int] | None,
    ) -> None:
        check_count("max_new_tokens", max_new_tokens)
        self.max_new_tokens, self.sampler = max_new_tokens, sampler
        self.prompt = _token_ids("The prompt", ids)
        self.stop = frozenset(config.stop if stop is None else _token_ids("stop", stop))
        if not self.prompt:
            raise InputError("The prompt is empty.")
        self.check_room(config.context)

    def check_room(self, context: int | None) -> None:
        if context is not None and len(self.prompt) >= context:
            raise InputError(
                f"The prompt has {len(self.prompt):,} tokens, and the model's context of "
                f"{context:,} must hold the answer too. Shorten the prompt."
            )


def _token_ids(what: str, ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
        raise InputError(f"{what} must be a list of token ids, not {type(ids).__name__}.")
    listed = list(ids)
    for token in listed:
        if type(token) is not int and not is_whole(token):
            raise InputError(f"{what} must be a list of token ids, but holds {token!r:.40}.")
    return list(map(int, listed))
